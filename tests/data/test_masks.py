"""Segmentation data: layouts, the meaning of masks, bad input, and augmentation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mask_helpers import COLOURS, NAMES, save, scene, write_scenes
from PIL import Image

import vit_jax
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.masks import survey
from vit_jax.data.masks.augment import MaskAugmentation
from vit_jax.data.masks.dataset import open_masks
from vit_jax.data.sources.class_lists import read_classes
from vit_jax.data.sources.layouts import open_dataset

PIXELS, MASK = scene()
LABELS = np.where(MASK == 255, -1, MASK.astype(int))
PLAIN = MASK % 255


def one(root, mask, classes=None, ignore_label=255, name="a.png"):
    save(root / "images/a.jpg", PIXELS)
    save(root / "masks" / name, mask)
    if classes:
        (root / "classes.txt").write_text(classes)
    data = open_masks(root, ignore_label)
    return data, data.split("all")[0][1]


def with_palette(mask):
    picture = Image.fromarray(mask)
    picture.putpalette(bytes(reversed(range(256))) * 3)
    return picture


@pytest.mark.parametrize(
    "mask",
    [
        MASK,
        with_palette(MASK),
        MASK.astype(np.uint16),
        np.dstack([MASK] * 3),
        np.dstack([MASK, np.zeros_like(MASK)]),
    ],
)
def test_values_are_read_as_they_are_stored(tmp_path, mask):
    data, labels = one(tmp_path, mask, name="a_mask.PNG")
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize(
    "line",
    [
        "{name} {r} {g} {b}",
        "{r} {g} {b}\t{name}",
        "{name},{r},{g},{b}\r\n",
        "{n}: {name} ({r}, {g}, {b})",
        "{name} #{r:02x}{g:02X}{b:02x}",
    ],
)
def test_a_colour_mask_with_its_table(tmp_path, line):
    rows = enumerate(zip(NAMES, COLOURS, strict=True))
    text = "\n".join(line.format(n=n, name=name, r=r, g=g, b=b) for n, (name, (r, g, b)) in rows)
    data, labels = one(tmp_path, np.uint8(COLOURS)[PLAIN], "\ufeff" + text)
    assert (data.classes, data.coding.colours) == (tuple(NAMES), tuple(COLOURS))
    np.testing.assert_array_equal(labels, PLAIN)


@given(text=st.text("ab 019,#:()\n\t", max_size=30))
def test_any_class_list_is_read_or_refused(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "classes.txt").write_text(text)
    try:
        names, colours, _ = read_classes(file)
    except vit_jax.UserError as error:
        assert "classes.txt" in str(error)
        return
    assert all(names) and len(set(names)) == len(names) == len(colours or names)


@pytest.mark.parametrize(
    ("ignore_label", "classes", "expected"),
    [(2, ("grass", "brick"), [0, 1, -1]), (0, tuple(NAMES), [-1, 1, 2])],
)
def test_an_ignored_class_keeps_the_others_indices(tmp_path, ignore_label, classes, expected):
    data, labels = one(tmp_path, PLAIN, "0 grass\n1 brick\n2 water", ignore_label)
    assert (data.classes, data.coding.ignored_class) == (classes, None if ignore_label else 0)
    np.testing.assert_array_equal(labels, np.array(expected)[PLAIN])


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (MASK, dict(name="b.png"), r"images/a.jpg has no mask. It would be .*masks/a.png"),
        (MASK.T.copy(), {}, r"masks/a.png is 28x20 .*a.jpg is 20x28"),
        (MASK, dict(classes="a\nb"), r"masks/a.png has the label 2, which is out of range"),
        (MASK, dict(classes="a\nb\nc", ignore_label=9), r"a.png has the label 255"),
        (np.uint8(COLOURS)[PLAIN], {}, r"masks/a.png is in colour, and no table"),
        (PIXELS, dict(classes="a 1 2 3\nb 4 5 6"), r"masks/a.png has the colour \(\d+, "),
        (MASK, dict(name="a.jpg"), r"masks/a.jpg is a JPEG"),
        (MASK, dict(classes="a\nb\na"), r"classes.txt names 'a' twice"),
        (MASK, dict(classes="a 1 2 3\nb\nc"), r"needs a colour of its own"),
        (MASK, dict(classes="1 a\n2 b\n3 c"), r"numbered from 0"),
    ],
)
def test_a_bad_mask_is_named_when_the_data_is_opened(tmp_path, mask, options, message):
    with pytest.raises(vit_jax.UserError, match=message):
        one(tmp_path, mask, **options)


def test_a_photo_that_exif_turns_needs_an_upright_mask(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    save(tmp_path / "masks/a.png", MASK)
    (tmp_path / "images").mkdir()
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "images/a.jpg", exif=exif)
    np.testing.assert_array_equal(open_masks(tmp_path, 255).split("all")[0][1], LABELS)


def test_the_check_is_cached_until_a_mask_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_CACHED_FROM", 1)
    one(tmp_path, MASK)
    with monkeypatch.context() as patch:
        patch.setattr(survey, "read_mask", None)
        assert len(open_masks(tmp_path, 255).classes) == 3
    save(tmp_path / "masks/a.png", np.uint8(PLAIN * 2))
    assert len(open_masks(tmp_path, 255).classes) == 5


def test_splits_inside_or_outside_and_a_test_split_without_masks(tmp_path):
    for folder in ("a/images/Training/x", "a/images/test", "b/train/images/x", "b/test/images"):
        save(tmp_path / folder / "0.png", PIXELS)
    for folder in ("a/masks/train/x", "b/train/masks/x"):
        save(tmp_path / folder / "0.png", MASK)
    for root in "ab":
        assert list(open_masks(tmp_path / root, 255).splits) == ["train"]
    save(tmp_path / "b/val/images/0.png", PIXELS)
    with pytest.raises(vit_jax.UserError, match="val/images have no folder of masks"):
        open_masks(tmp_path / "b", 255)


def test_a_holdout_keeps_each_image_with_its_mask_and_a_classifier_is_told(tmp_path):
    rest, held = open_masks(
        write_scenes(tmp_path, [(9, 9 + n) for n in range(10)]), 255
    ).for_training("holdout")
    assert (len(rest), len(held)) == (8, 2)
    assert all(Image.open(image).size[::-1] == labels.shape for image, labels in (*rest, *held))
    with pytest.raises(vit_jax.UserError, match="--config=segment"):
        open_dataset(tmp_path)


def test_cityscapes_ids_become_its_19_classes(tmp_path, caplog):
    ids = np.resize(np.uint8([0, 7, 8, 9, 26, 29, 33]), MASK.shape)
    for split in ("train", "val", "test"):
        save(tmp_path / f"leftImg8bit/{split}/ulm/ulm_1_leftImg8bit.png", PIXELS)
        save(tmp_path / f"gtFine/{split}/ulm/ulm_1_gtFine_labelIds.png", ids)
        save(tmp_path / f"gtFine/{split}/ulm/ulm_1_gtFine_color.png", PIXELS)
    data = open_masks(tmp_path, 255)
    assert (list(data.splits), len(data.classes), data.classes[13]) == (["train", "val"], 19, "car")
    assert data.split("val")[0][1][0, :7].tolist() == [-1, 0, 1, -1, 13, -1, 18]
    assert "have no image" not in caplog.text


def test_ade20k_ignores_0_and_counts_from_1(tmp_path):
    for split in ("training", "validation"):
        save(tmp_path / f"images/{split}/ADE_1.jpg", PIXELS)
        save(
            tmp_path / f"annotations/{split}/ADE_1.png", np.resize(np.uint8([0, 1, 150]), (20, 28))
        )
    rows = [f"{n}\t0.1\t9\t9\tthing {n}, item" for n in range(1, 151)]
    (tmp_path / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    data = open_masks(tmp_path, 255)
    assert (len(data.classes), data.classes[0]) == (150, "thing 1, item")
    assert data.split("val")[0][1][0, :3].tolist() == [-1, 0, 149]


@given(
    crop=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    short_side=st.sampled_from([0, 7, 45]),
    seed=st.integers(0, 999),
)
def test_image_and_mask_move_alike_and_no_label_is_made_up(crop, short_side, seed):
    """The image's channels tell each pixel's row and column, and so does its label."""
    rows, columns = np.indices((20, 28))
    pixels, view = np.uint8(np.dstack([8 * rows, 8 * columns, 0 * rows])), Preprocessing(crop)
    mask, rng = np.int16(1000 * rows + 10 * columns), np.random.default_rng(seed)
    image, labels = MaskAugmentation(min_scale=0.8, max_scale=2)(
        pixels, mask, view, short_side, rng
    )
    assert (image.shape, labels.shape) == ((*crop, 3), crop)
    real = labels != -1
    assert np.isin(labels[real], mask).all() and (image[~real] == 128).all()
    places = np.stack([labels // 1000, labels % 1000 // 10], -1)
    assert np.abs(image[..., :2] / 8 - places)[real].max() <= (1 if short_side == 7 else 0.7)


def test_crops_vary_and_avoid_a_single_class():
    def crops(**options):
        augment, rng = (
            MaskAugmentation(min_scale=1, max_scale=1, **options),
            np.random.default_rng(0),
        )
        mask, view = np.int16(np.indices((20, 28))[1] >= 14), Preprocessing((8, 12))
        return np.stack([augment(PIXELS, mask, view, 0, rng)[1] for _ in range(100)])

    mixed, any_crop = crops(), crops(max_class_share=1, flip=False)
    assert np.mean(abs(mixed.mean((1, 2)) - 0.5) <= 0.25) > 0.95
    assert np.mean(abs(any_crop.mean((1, 2)) - 0.5) <= 0.25) < 0.6
    assert 0.3 < mixed[:, 0, 0].mean() < 0.7 and (np.diff(any_crop) >= 0).all()
