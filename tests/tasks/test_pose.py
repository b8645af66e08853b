"""Poses: their files, their views, and their scores."""

import json

import numpy as np
import pytest
from box_helpers import save, tiny
from hypothesis import given
from hypothesis import strategies as st
from scene_helpers import CAMERA, write_poses

import vit_jax
from vit_jax import UserError
from vit_jax.data.columns import Columns
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.media import IMAGES
from vit_jax.data.pose import geometry, meshes, views
from vit_jax.data.pose.inputs import Keypoints, MetricCloud
from vit_jax.data.pose.reading import open_poses

AUGMENT = views.PoseAugmentation(color_jitter=0.0, rotation=90.0)


@given(st.integers(0, 10**6))
def test_alignment_undoes_a_similarity_but_no_mirror(seed):
    rng = np.random.default_rng(seed)
    pose = rng.normal(size=(1, 9, 3))
    moved = 3 * pose @ geometry.random_turn(180, 180, rng) + 7
    np.testing.assert_allclose(geometry.aligned(moved, pose), pose, atol=1e-9)
    assert np.abs(geometry.aligned(moved * [-1, 1, 1], pose) - pose).mean() > 0.05


@given(st.integers(0, 10**6))
def test_a_photo_its_pixels_and_its_joints_move_together(seed):
    camera = np.array([[900.0, 0, 40], [0, 900, 30], [0, 0, 1]])
    joints = np.array([[0, 0, 9], [0.12, 0.05, 9]])
    pixels, photo = geometry.project(joints, camera), np.zeros((60, 80, 3), np.uint8)
    photo[32:38, 49:55] = 255
    pose, view = dict(joints=joints, camera=camera, pixels=pixels), Preprocessing((64, 48), mean=0)
    row = views.of_photo(photo, pose, view, AUGMENT, np.random.default_rng(seed))
    spot = np.argwhere(row["input"][..., 0] > 127).mean(0)[::-1] + 0.5
    np.testing.assert_allclose((row["pixels"][1] + 1) * (24, 32), spot, atol=0.7)
    in_photo, in_space = np.diff(row["pixels"], axis=0)[0] * (4, 3), row["joints"][1, :2]
    np.testing.assert_allclose(*(x / np.linalg.norm(x) for x in (in_photo, in_space)), atol=1e-4)


def test_clouds_and_keypoints_turn_with_their_pose(tmp_path):
    root, rng = write_poses(tmp_path), np.random.default_rng(0)
    file, pose = open_poses(root, Columns(), MetricCloud.media).splits["val"][0]
    row = views.of_cloud(file, pose, MetricCloud(12), AUGMENT, rng)
    nearest = np.nanmin(np.linalg.norm(row["input"][:, None] - row["joints"], axis=-1), 0)
    np.testing.assert_allclose(nearest, 0.01, atol=1e-6)
    pixels, pose = open_poses(root, Columns(), Keypoints.media).splits["val"][0]
    row = views.of_keypoints(pixels, pose, view := Keypoints(13), AUGMENT, rng)
    points = np.concatenate([row["joints"], row["corners"]]) + pose["joints"][0]
    np.testing.assert_allclose(
        row["input"], view(geometry.project(points, np.array(CAMERA))), atol=1e-4
    )


def test_versions_of_one_pose_stay_in_one_split(tmp_path):
    root = write_poses(tmp_path, training=10)
    for n in range(10, 30):
        save(root / f"training/rgb/{n:08}.png", np.full((24, 32, 3), n, np.uint8))
    rest, held = open_poses(root, Columns(), IMAGES).for_training("holdout")
    rest, held = ({x["joints"].tobytes() for x in each.targets} for each in (rest, held))
    assert (len(rest), len(held)) == (8, 2) and not rest & held


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("xyz", lambda x: (1000 * np.array(x)).tolist(), "Give them in metres"),
        ("xyz", lambda x: [x[0][:4], *x[1:]], "lists of equal lengths"),
        (
            "xyz",
            lambda x: [[[None, 0, 1], *x[0][1:]], *x[1:]],
            r"no number at the place \[0, 0, 0\]",
        ),
        ("xyz", lambda x: (-np.array(x)).tolist(), "behind the camera"),
        ("K", lambda x: x[1:], r"must hold \[3, 3\] for each pose"),
    ],
)
def test_a_fault_is_named(name, change, message, tmp_path):
    file = write_poses(tmp_path) / f"training_{name}.json"
    save(file, change(json.loads(file.read_text())))
    with pytest.raises(UserError, match=message):
        open_poses(tmp_path, Columns(), IMAGES)


def test_a_missing_photo_does_not_shift_the_labels(tmp_path):
    (write_poses(tmp_path) / "training/rgb/00000003.png").unlink()
    with pytest.raises(UserError, match="It has 0 with the number 3"):
        open_poses(tmp_path, Columns(), IMAGES)


def test_the_joints_of_a_mesh_are_learned_from_examples():
    rng = np.random.default_rng(0)
    weights, vertices = rng.dirichlet(np.ones(12), 4), rng.normal(size=(30, 12, 3))
    np.testing.assert_allclose(
        meshes.fit_regressor(vertices, weights @ vertices), weights, atol=1e-3
    )


@pytest.mark.slow
def test_a_mesh_goes_from_its_template_to_a_file(tmp_path):
    root, (name, options) = write_poses(tmp_path / "data", mesh=True), tiny("metro")
    model = dict(name=name, mesh_widths=(8,), mesh_depth=1, **options)
    fields = dict(dataset=root, model=model, resolution=16, batch=4, total_steps=1, base_lr=0.0)
    scores = vit_jax.train("pose", tmp_path / "run", template=root / "hand.obj", **fields)
    assert scores["eval/mpjpe"] == pytest.approx(scores["eval/mean_pose_mpjpe"], rel=0.02)
    assert scores["eval/pa_mpvpe"] < scores["eval/mpvpe"]
    (found,) = vit_jax.load(tmp_path / "run").predict(
        root / "evaluation/rgb/00000000.png", out=tmp_path / "out"
    )
    mesh = meshes.Mesh.read(tmp_path / "out/00000000_pose.obj")
    assert mesh.faces == [[0, 1, 2], [9, 8, 7]]
    np.testing.assert_allclose(mesh.vertices, found["vertices"], atol=1e-6)
    with pytest.raises(UserError, match="The mesh has 3 vertices"):
        template = save(tmp_path / "small.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\n")
        vit_jax.train("pose", tmp_path / "other", template=template, **fields)
