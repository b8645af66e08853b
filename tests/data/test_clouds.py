import numpy as np
import pytest
from helpers import assert_close, random_images
from hypothesis import given
from hypothesis import strategies as st

from vit_jax import UserError
from vit_jax.data.media import CLOUDS
from vit_jax.data.points.decoding import read_cloud
from vit_jax.data.points.preprocessing import Cloud, CloudAugmentation, fit_box
from vit_jax.data.sources.layouts import open_dataset

POINTS = np.array([[0, 0, 0.5], [1.5, 0, 0], [0, -2, 0], [0, 0, 3], [1, 1, 1]])
# Two squares, at heights 0 and 1, with areas 1 and 9.
SQUARES = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n3 0 1\n3 3 1\n0 3 1\n4 0 1 2 3\n4 4 5 6 7 255 0 0\n"


def lines(separator, end="\n", more=""):
    return "".join(separator.join(map(str, row)) + more + end for row in POINTS)


@pytest.mark.parametrize(
    "data",
    [
        lines(" ").encode(),
        lines("\t", "\r\n\r\n").encode("utf-16"),
        ("X,Y,Z\n" + lines(",")).encode("utf-8-sig"),
        lines(", ").encode(),
        lines(";").replace(".", ",").encode(),
        ("# A scan\n5\n" + lines("  ", more=" 255 0 0")).encode(),
        ("OFF\n5 0 0\n" + lines(" ")).encode(),
    ],
)
def test_text_files_as_people_have_them(tmp_path, data):
    (file := tmp_path / ("a.off" if data.startswith(b"OFF") else "a.XYZ")).write_bytes(data)
    assert_close(read_cloud(file, 100), POINTS, 0)


@pytest.mark.parametrize("header", ["OFF\n8 2 0\n", "OFF8 2 0\n", "COFF\n# Made by hand\n8 2\n"])
def test_a_mesh_is_sampled_by_area(tmp_path, header):
    (tmp_path / "a.off").write_text(header + SQUARES)
    points = read_cloud(tmp_path / "a.off", 5000)
    upper = points[points[:, 2] > 0.5]
    assert len(upper) == pytest.approx(4500, abs=70)
    assert_close(upper.mean(0), [1.5, 1.5, 1], 0.03)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", "", "has 0 points"),
        ("a.xyz", "1 2 3\n4 5 6\n", "has 2 points; at least 4"),
        ("a.xyz", lines(" ") + "1 nan 2\n", "1 points that are not finite, from point 5"),
        ("a.xyz", lines(" ") + "1 2\n", "line 6"),
        ("a.xyz", "1 2 3\n" * 5, "in one place"),
        ("a.off", SQUARES, "does not start with OFF"),
        ("a.off", "OFF 800 2\n" + SQUARES, "cut short"),
        ("a.off", "OFF 8 2\n" + SQUARES.replace("6 7", "6 8"), "line 11 is not a face"),
        ("a.npy", "<html>", "not a plain array"),
        ("a.npy", np.zeros((9, 2)), r"\[P, 3\]"),
        ("a.npy", np.array([{}]), "not a plain array"),
        ("a.ply", "", "not a point cloud"),
    ],
)
def test_a_bad_cloud_is_named(tmp_path, name, content, message):
    file = tmp_path / name
    file.write_text(content) if isinstance(content, str) else np.save(file, content)
    with pytest.raises(UserError, match=message) as error:
        Cloud()(file)
    assert str(file) in str(error.value) and "allow_pickle" not in str(error.value)


@given(st.sampled_from(["a.xyz", "a.off"]), st.text("0123 \n\n  ,.;-e#OFx", max_size=80))
def test_any_text_gives_a_cloud_or_a_clear_error(tmp_path_factory, name, text):
    file = tmp_path_factory.mktemp("cloud") / name
    file.write_text(("OFF 8 3\n" + SQUARES if name == "a.off" else lines(" ")) + text)
    try:
        view = Cloud(4)(file)
    except UserError as error:
        assert name in str(error)
    else:
        assert np.abs(view).max() <= 1


def test_a_view_ignores_order_place_and_size_and_is_padded():
    points = random_images(50, 3)
    assert_close(Cloud(20)(7 * points[::-1] + 100), Cloud(20)(points), 1e-4)
    view = Cloud(64)(points)
    assert np.isnan(view[50:]).all() and np.abs(view[:50]).max() == pytest.approx(1)


def test_rotation_keeps_the_upright_axis_and_the_shape_and_scale_changes_it():
    def proportions(points):
        return np.array([points[:, 1].std(), np.hypot(*points[:, ::2].std(0))]) / points.std(0)[1]

    points, rng = random_images(30, 3) * [3, 1, 0.2], np.random.default_rng(0)
    turned = [CloudAugmentation(rotation=180, up="y")(points, Cloud(30), rng) for _ in range(10)]
    assert_close([proportions(each) for each in turned], [proportions(fit_box(points))] * 10)
    assert {each.std(0).argmax() for each in turned} == {0, 2}
    scaled = [CloudAugmentation(scale=0.3)(points, Cloud(30), rng) for _ in range(10)]
    assert np.ptp([proportions(each)[1] for each in scaled]) > 0.5


def test_archives_are_splits_and_a_bad_cloud_in_one_is_named(tmp_path):
    points, names = random_images(3, 6, 3), np.array(["sofa", "bed"])
    np.savez(tmp_path / "train.npz", points=points, labels=[0, 1, 0], class_names=names)
    np.savez(tmp_path / "test.npz", points=points[:1], labels=[0], class_names=names)
    data = open_dataset(tmp_path, None, CLOUDS)
    assert [data.classes[data.split("train")[n][1]] for n in range(3)] == ["sofa", "bed", "sofa"]
    assert_close(data.split("test")[0][0], points[0], 0)
    points[2, 4] = np.inf
    for arrays, message in [
        (dict(points=points, labels=[0, 1, 0]), r"Cloud 2 of .*test\.npz has 1 points"),
        (dict(points=points[:1], labels=[2], class_names=names), "class_names lack: 2"),
        (dict(points=points, labels=[0]), "for 1 labels"),
        (dict(x=points), "needs the arrays"),
    ]:
        np.savez(tmp_path / "test.npz", **arrays)
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path, None, CLOUDS)
