"""What a mask's values mean is told by the contents, or refused."""

import numpy as np
import pytest
from helpers import photos
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.masks.dataset import open_masks

STRIPES = np.arange(14 * 20).reshape(14, 20) // 100  # 0, 1 and 2.
COLOURS = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0)])


def write(root, masks, image="images/{}.png", mask="masks/{}.png"):
    for n, each in enumerate(masks):
        photos(root, image.format(n))
        (file := root / mask.format(n)).parent.mkdir(parents=True, exist_ok=True)
        (each if isinstance(each, Image.Image) else Image.fromarray(np.uint8(each))).save(file)
    return root


def painted(values, colours):
    picture = Image.fromarray(np.uint8(values))
    picture.putpalette(np.uint8(colours).tobytes())
    return picture


def labels(data, split="all"):
    return [data.split(split)[n][1].tolist() for n in range(len(data.split(split)))]


@pytest.mark.parametrize("white", [1, 255])
def test_two_level_masks_are_two_scored_classes_even_in_ade20ks_folders(tmp_path, white):
    write(
        tmp_path, [white * (STRIPES > 0)], "images/training/{}.png", "annotations/training/{}.png"
    )
    data = open_masks(tmp_path, 255)
    assert (data.classes, labels(data, "train")) == (("0", "1"), [(STRIPES > 0).tolist()])


def test_palette_colours_count_over_their_order(tmp_path):
    write(tmp_path, [painted(STRIPES, COLOURS), painted(2 - STRIPES, COLOURS[::-1])])
    with pytest.raises(UserError, match="order their colours differently"):
        open_masks(tmp_path, 255)
    (tmp_path / "classes.txt").write_text("ground 0 0 0\nroof 255 0 0\ntree 0 255 0")
    assert labels(open_masks(tmp_path, 255)) == [STRIPES.tolist()] * 2


def test_black_is_class_0_wherever_its_palette_has_it(tmp_path):
    write(tmp_path, [painted(STRIPES == 0, [(255, 255, 255), (0, 0, 0)])])
    assert labels(open_masks(tmp_path, 255)) == [(STRIPES > 0).tolist()]


@pytest.mark.parametrize(
    "values", [STRIPES * 127 + (STRIPES > 1), STRIPES * 50, np.arange(280).reshape(14, 20) % 256]
)
def test_grey_levels_are_not_taken_for_indices(tmp_path, values):
    with pytest.raises(UserError, match="do not look like the indices"):
        open_masks(write(tmp_path, [values]), 255)


def test_grey_levels_are_classes_once_they_are_listed(tmp_path):
    (write(tmp_path, [STRIPES * 50]) / "classes.txt").write_text("a 0 0 0\nb 50 50 50\nc #646464")
    assert labels(open_masks(tmp_path, 255)) == [STRIPES.tolist()]


def test_masks_that_mark_with_1_here_and_255_there_are_refused(tmp_path):
    with pytest.raises(UserError, match="Save them alike"):
        open_masks(write(tmp_path, [STRIPES > 0, 255 * (STRIPES > 0)]), 255)


@pytest.mark.parametrize("ignore_label", [3, 255])
def test_a_title_in_the_list_of_classes_is_refused(tmp_path, ignore_label):
    (file := write(tmp_path, [STRIPES]) / "classes.txt").write_text("Streets\nsky\nroad\ncar")
    with pytest.raises(UserError, match="If 'Streets' is a title"):
        open_masks(tmp_path, ignore_label)
    file.write_text("Streets\n0 sky\n1 road\n2 car")
    assert open_masks(tmp_path, ignore_label).classes == ("sky", "road", "car")


def test_masks_of_one_class_are_not_trained_on(tmp_path):
    data = write(tmp_path / "data", [STRIPES > 0] * 2)
    with pytest.raises(UserError, match="only one class"):
        vit_jax.train(
            "segment",
            tmp_path / "run",
            dataset=data,
            ignore_label=0,
            model={"name": "setr_naive_vit"},
        )


def test_roboflows_export(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split, [STRIPES], "a.rf.{}.jpg", "a.rf.{}_mask.png")
    (tmp_path / "train/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, a\n2, b\n")
    data = open_masks(tmp_path, 255)
    assert (data.classes, labels(data, "val")) == (("background", "a", "b"), [STRIPES.tolist()])


def test_pascal_voc(tmp_path):
    palette = np.zeros((256, 3))
    palette[[15, 255]] = (192, 128, 128), (224, 224, 192)
    root, values = tmp_path / "VOCdevkit/VOC2012", np.array([0, 15, 255])[STRIPES]
    write(
        root,
        [painted(values, palette)] * 2,
        "JPEGImages/2007_00000{}.jpg",
        "SegmentationClass/2007_00000{}.png",
    )
    photos(root, "JPEGImages/2008_000001.jpg")
    (root / "Annotations").mkdir()
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in dict(train="2007_000000", val="2007_000001", trainval="").items():
        (lists / f"{name}.txt").write_text(text + "\n")
    data = open_masks(tmp_path, 255)
    assert (len(data.classes), data.classes[15], data.splits.keys()) == (
        21,
        "person",
        {"train", "val"},
    )
    assert labels(data, "val") == [np.array([0, 15, -1])[STRIPES].tolist()]
