"""Boxes as labelling tools save them: every layout gives the same objects, or a clear error."""

import re
import shutil

import numpy as np
import pytest
from box_helpers import COLOURS, as_coco, as_voc, as_yolo, save, save_images, scenes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from vit_jax import UserError
from vit_jax.api.launching import inspect, usual_recipe
from vit_jax.data.boxes import canvas, outlines
from vit_jax.data.boxes.augment import BoxAugmentation
from vit_jax.data.boxes.dataset import open_boxes
from vit_jax.data.boxes.objects import Objects
from vit_jax.data.columns import Columns
from vit_jax.data.image.preprocessing import Preprocessing

SPLITS = dict(train=scenes(6), val=scenes(4, seed=1))
BOTH, SIZE = SPLITS["train"] | SPLITS["val"], (48, 64)


def opened(path, **columns):
    return open_boxes(path, Columns(columns))


def contents(data):
    def listed(objects):
        rows = zip(objects.labels, objects.boxes.round(3).tolist(), strict=True)
        return [(data.classes[label], box) for label, box in rows]

    return {
        k: {x[0].split("/")[-1][:-4]: listed(x[1]) for x in own} for k, own in data.splits.items()
    }


def coco(root):
    for split, found in SPLITS.items():
        save_images(root / f"{split}2017", found)
        save(root / f"annotations/instances_{split}2017.json", as_coco(found))
    save(root / "annotations/person_keypoints_val2017.json", as_coco({}))


def roboflow_coco(root):
    for folder, found in zip(("train", "valid"), SPLITS.values(), strict=True):
        save_images(root / folder, found)
        content = as_coco(found, [("blue", 1), ("red", 2)])
        content["categories"].insert(0, dict(id=0, name="red"))
        save(root / folder / "_annotations.coco.json", content)


def label_studio(root):
    for split, found in SPLITS.items():
        save_images(root / "images" / split, found)
    save(root / "result.json", as_coco(BOTH, prefix="C:\\studio\\upload\\1\\"))
    save(root / "notes.json", [1, 2])


def voc(root):
    save_images(root / "JPEGImages", BOTH)
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    for name, (_, objects) in BOTH.items():
        save(root / f"Annotations/{name}.xml", as_voc(SIZE, objects, more=part))
    for name, found in (*SPLITS.items(), ("trainval", BOTH), ("red_train", BOTH)):
        save(root / f"ImageSets/Main/{name}.txt", "\r\n".join(found))


def voc_from_zero(root):
    for split, found in SPLITS.items():
        save_images(root / split, found)
        for name, (_, objects) in found.items():
            text = as_voc((0, 0), objects, first=1e-6)
            (root / split / f"{name}.xml").write_bytes(text.encode("utf-16"))


def ultralytics(root):
    for folder, found in zip(("a", "b"), SPLITS.values(), strict=True):
        save_images(root / "images" / folder, found)
        for name, (_, objects) in found.items():
            if objects:
                save(root / "labels" / folder / f"{name}.txt", as_yolo(SIZE, objects))
    save(
        root / "data.yaml",
        "train: /else/images/a\nval: ../images/b\nnames:\n 0: blue\n 1: red\n 2: no",
    )


def darknet(root):
    save_images(root / "obj", BOTH)
    for name, (_, objects) in BOTH.items():
        save(root / f"obj/{name}.txt", "\ufeff" + as_yolo(SIZE, objects).replace(".", ",") + "\n")
    save(root / "obj.names", "blue\nred\n")
    for name, found in zip(("train", "valid"), SPLITS.values(), strict=True):
        save(root / f"{name}.txt", "\n".join(f"data/obj/{x}.png" for x in found))


def table(header, cells, separator=","):
    def write(root):
        save_images(root / "images", BOTH)
        for split, found in SPLITS.items():
            rows = [header.split(",")] * bool(header)
            for name, (_, objects) in found.items():
                rows += [[f"{name}.png", *cells(label, *box)] for label, box in objects] or [
                    [f"{name}.png"]
                ]
            save(root / f"{split}.csv", "\n".join(separator.join(map(str, row)) for row in rows))

    return write


LAYOUTS = {x.__name__: x for x in (coco, roboflow_coco, label_studio, voc, voc_from_zero)}
LAYOUTS |= dict(
    ultralytics=ultralytics,
    darknet=darknet,
    tensorflow=table("filename,width,height,class,xmin,ymin,xmax,ymax", lambda *x: (64, 48, *x)),
    makesense=table(
        "image_name,label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_width,image_height",
        lambda label, a, b, c, d: (label, a, b, c - a, d - b, 64, 48),
    ),
    open_images=table(
        "ImageID,LabelName,XMin,XMax,YMin,YMax",
        lambda label, a, b, c, d: (label, a / 64, c / 64, b / 48, d / 48),
    ),
    centres=table(
        "file,label,x_center,y_center,w,h",
        lambda label, a, b, c, d: (
            label,
            *(str(x).replace(".", ",") for x in ((a + c) / 2, (b + d) / 2)),
            c - a,
            d - b,
        ),
        ";",
    ),
    sizes_too=table(
        "file,label,x1,y1,x2,y2,width,height", lambda x, a, b, c, d: (x, a, b, c, d, c - a, d - b)
    ),
    packed=table(
        "image_id,bbox,category", lambda x, a, b, c, d: (f'"[{a}, {b}, {c - a}, {d - b}]"', x)
    ),
    no_header=table("", lambda label, *box: (*box, label)),
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_objects(layout, tmp_path):
    LAYOUTS[layout](tmp_path)
    expected = {k: {name: x[1] for name, x in found.items()} for k, found in SPLITS.items()}
    assert contents(data := opened(tmp_path)) == expected and data.classes == ("blue", "red")
    assert usual_recipe("vit_jax", str(tmp_path), {}) == "detect"


def test_a_zip_file_and_a_bucket_give_what_the_folder_does(tmp_path, bucket):
    for layout in (voc, ultralytics, coco):
        layout(root := bucket.folder / layout.__name__)
        packed = shutil.make_archive(tmp_path / root.name, "zip", root)
        assert (
            contents(opened(packed))
            == contents(opened(f"{bucket.url}/{root.name}"))
            == contents(opened(root))
        )


def test_nothing_is_left_out_in_silence(tmp_path):
    save_images(tmp_path, found := scenes(12))
    notes = (content := as_coco(found))["annotations"]
    notes[0]["bbox"], notes[1]["bbox"], notes[2]["iscrowd"] = [5, 5, 0, 9], [50, -4, 20, 30], 1
    notes.append(notes[5] | dict(id=99))
    data = opened(save(tmp_path / "boxes.json", content))
    assert contents(data)["all"]["s0_0"] == [("red", [50, 0, 64, 26])]
    assert data.ids == dict(blue=3, red=17) and data.splits["all"][2][1].ignored.tolist() == [
        True,
        False,
    ]
    report = inspect("detect", dataset=tmp_path)
    assert report.splits["all"]["classes"] == dict(blue=10, red=11) and report.samples[0].picture
    for words in (
        "no area.*1 .s0_0",
        "past the edge.*1 .s0_0",
        "Crowds.*1 .s0_2",
        "repeat.*1 .s0_3",
    ):
        assert any(re.search(words, line) for line in report.lines())
    assert (
        "Images without any: 1." in (told := " ".join(report.to_json()["notes"]))
        and "unused" in told
    )


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn", ["stored", "upright"])
def test_boxes_and_masks_follow_the_exif_tag(orientation, drawn, tmp_path):
    pixels, (exif := Image.Exif())[0x112] = scenes(1)["s0_0"][0], orientation
    Image.fromarray(pixels).save(file := tmp_path / "a.png", exif=exif)
    shown = np.array(ImageOps.exif_transpose(Image.open(file)))

    def red_box(pixels):
        rows, columns = np.nonzero((pixels == COLOURS["red"]).all(-1))
        return [int(x) for x in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]

    seen = pixels if drawn == "stored" else shown
    save(tmp_path / "boxes.json", as_coco({"a": (seen, [("red", red_box(seen))])}))
    if orientation < 5:  # The stated size then tells nothing.
        with pytest.raises(UserError, match=r"a\.png is turned by its EXIF tag"):
            opened(tmp_path)
    _, objects = opened(tmp_path, **{"frame": drawn} if orientation < 5 else {}).splits["all"][0]
    assert objects.boxes.tolist() == [red_box(shown)]
    np.testing.assert_array_equal(outlines.mask_of(objects, 0), (shown == COLOURS["red"]).all(-1))


def test_an_ambiguous_table_is_refused_until_its_form_is_named(tmp_path):
    save_images(tmp_path, scenes(1))
    save(tmp_path / "boxes.csv", "file,x,y,w,h\ns0_0.png,20,20,10,8")
    with pytest.raises(UserError, match=r"could be xywh or cxcywh.*columns\.box"):
        opened(tmp_path)
    assert contents(opened(tmp_path, box="cxcywh")) == {
        "all": {"s0_0": [("object", [15, 16, 25, 24])]}
    }


def spoil_boxes(change):
    return lambda x: [each.update(bbox=change(*each["bbox"])) for each in x["annotations"]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_boxes(lambda x, y, w, h: [x, y, x + w, y + h]), "coordinates are not those of COCO"),
        (spoil_boxes(lambda *box: [x / 64 for x in box]), "coordinates are not those of COCO"),
        (spoil_boxes(lambda *box: [*box[:3], float("nan")]), "'nan' where a box needs a number"),
        (spoil_boxes(lambda *box: []), "needs a bbox of four numbers"),
        (lambda x: x["annotations"][0].update(category_id=5), "category_id 5"),
        (lambda x: x["annotations"][0].update(image_id=50), "image_id 50"),
        (lambda x: x["annotations"][0].pop("image_id"), "missing or wrong"),
        (lambda x: x["annotations"][0].update(segmentation=[[0, 0, 1e9, 0, 9, 9]]), "polygon"),
        (
            lambda x: x["annotations"][0].update(segmentation=dict(size=SIZE, counts=[1, 9999])),
            "run lengths",
        ),
        (lambda x: x["images"][0].update(width=128, height=96), "is 128x96 .* but it is 64x48"),
        (lambda x: x["images"][0].update(file_name="gone.png"), "gone.png"),
        (lambda x: x["images"][0].update(id=1), "Two images .* have the id 1"),
    ],
)
def test_a_fault_in_coco_json_is_named(spoil, message, tmp_path):
    save_images(tmp_path, SPLITS["train"])
    spoil(content := as_coco(SPLITS["train"]))
    with pytest.raises(UserError, match=message):
        opened(save(tmp_path / "boxes.json", content).parent)


@pytest.mark.parametrize(
    ("layout", "file", "text", "message"),
    [
        (
            darknet,
            "obj/s0_2.txt",
            "0 20 20 10 10",
            "line 1 has 20, but YOLO's values run from 0 to 1",
        ),
        (darknet, "obj/s0_2.txt", "\n2 .5 .5 .1 .1", "line 2 has the class 2"),
        (darknet, "obj/s0_2.txt", "0 .5 .5 .1 .1 .9", "6 value"),
        (
            LAYOUTS["no_header"],
            "val.csv",
            "s1_0.png,1,1,9,9,red\ns1_0.png,x,1,9,9,red",
            "'x' where",
        ),
        (LAYOUTS["tensorflow"], "val.csv", "file,xmin,ymin,xmax\ns1_0.png,1,1,9", "four columns"),
        (LAYOUTS["tensorflow"], "val.csv", "file,x1,y1,x2,y2\ns1_0.png,1,1,9,9", "only one has"),
        (ultralytics, "data.yaml", "names: [a", "as YAML"),
        (voc, "Annotations/s0_2.xml", "<annotation><object>", "as XML"),
        (voc, "Annotations/lost.xml", as_voc(SIZE, []), "lost.xml has no image"),
        (voc, "Annotations/s0_2.xml", as_voc(SIZE, [("Red", [1, 1, 9, 9])]), "look like one"),
        (voc, "Annotations/s0_2.xml", as_voc(SIZE, [("", [1, 1, 9, 9])]), "has no class"),
        (voc, "ImageSets/Main/val.txt", "s1_0\ns1_77", "s1_77"),
        (coco, "annotations/instances_val2017.json", '{"images": [', "as JSON"),
        (coco, "annotations/train_old.json", as_coco(SPLITS["train"]), "several files of boxes"),
    ],
)
def test_a_fault_in_another_file_is_named(layout, file, text, message, tmp_path):
    layout(tmp_path)
    save(tmp_path / file, text)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_numbered_masks_run_lengths_and_polygons_give_the_same_masks(tmp_path):
    (pixels, objects), numbers = (found := scenes(1))["s0_0"], np.zeros(SIZE, np.uint8)
    lines = []
    for number, (_, (x0, y0, x1, y1)) in enumerate(objects, 1):
        numbers[y0:y1, x0:x1] = number
        points = np.divide([x0, y0, x1, y0, x1, y1, x0, y1], SIZE[::-1] * 4)
        lines.append(" ".join(map(str, [0, *points])))
    for layout in ("png", "yolo", "coco"):
        save(tmp_path / layout / "images/s0_0.png", pixels)
    save(tmp_path / "png/masks/s0_0.png", numbers)
    save(tmp_path / "yolo/labels/s0_0.txt", "\n".join(lines))
    first, second = (content := as_coco(found))["annotations"]
    first["segmentation"] = outlines.as_run_lengths(numbers == 1)
    edges = np.flatnonzero(np.diff(numbers.T.ravel() == 2)) + 1
    second["segmentation"] = dict(size=SIZE, counts=np.diff([0, *edges, numbers.size]).tolist())
    save(tmp_path / "coco/boxes.json", content)
    for layout in tmp_path.iterdir():
        _, own = opened(layout).splits["all"][0]
        np.testing.assert_allclose(own.boxes, [box for _, box in objects], atol=1e-4)
        np.testing.assert_array_equal(
            outlines.mask_of(own, 0) + 2 * outlines.mask_of(own, 1), numbers
        )


def test_an_empty_polygon_is_no_mask(tmp_path):
    save_images(tmp_path, found := scenes(1))
    (content := as_coco(found))["annotations"][0]["segmentation"] = [[]]
    assert opened(save(tmp_path / "boxes.json", content)).splits["all"].without_masks()


@given(st.integers(0, 10**6))
def test_augmentation_moves_boxes_and_masks_with_the_image(seed):
    pixels, box = np.zeros((90, 120, 3), np.uint8), np.float32([[20, 10, 90, 70]])
    mask = np.zeros((90, 120), bool)
    mask[10:70, 20:90] = np.tri(60, 70)
    pixels[10:70, 20:90, 0], pixels[mask, 1] = 255, 255
    ones = np.ones(1, np.int32)
    objects = Objects((90, 120), box, ones, ones == 0, ones, [outlines.as_run_lengths(mask)])
    view, rng = Preprocessing((128, 192), mean=0), np.random.default_rng(seed)
    row = BoxAugmentation(crop=0.8)((pixels, objects), view, (128, 160), 2, 56, rng)
    rows, columns = np.nonzero(row["input"][..., 0] > 127)
    assert row["labels"].tolist() == [1, -1] and (row["size"] <= (128, 160)).all()
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(row["boxes"][0], seen, atol=0.6)
    moved = outlines.pasted(row["masks"][0] / 255, row["boxes"][0], (128, 160))
    assert (moved != (row["input"][..., 1] > 127)).sum() < 0.03 * len(rows)


def test_images_of_any_shape_fall_into_a_few_canvases():
    sizes = [tuple(x) for x in np.random.default_rng(0).integers(1, 3000, (500, 2)).tolist()]
    found = [canvas.canvas_for(size, (800, 1333)) for size in sizes]
    assert len({*found}) == 5
    assert (np.array([canvas.fitted(size, (800, 1333)) for size in sizes]) <= found).all()
    assert canvas.fitted((427, 640), (800, 1333)) == (800, 1199)
    groups = canvas.training_canvases(sizes, (800, 1333))
    assert len(groups) == 2 and sorted(np.concatenate([*groups.values()])) == [*range(500)]
    assert [*canvas.training_canvases([(480, 640)] * 20 + [(640, 480)], (480, 800))] == [(480, 640)]
