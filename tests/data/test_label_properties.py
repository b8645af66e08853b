"""Whatever is wrong with a file of labels, its data set is read or clearly refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from box_helpers import as_coco, as_voc, as_yolo, save, save_images, scenes, write_coco
from fuzzing import EDITS, VALUES, edited, is_read, places
from helpers import slow_but
from hypothesis import given, settings
from hypothesis import strategies as st
from scene_helpers import as_youtube_vis, write_davis, write_events, write_panoptic, write_poses
from test_packed import write_members

from vit_jax import UserError
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.dataset import open_boxes, open_segments, open_tracks
from vit_jax.data.captions.events import open_events
from vit_jax.data.captions.reading import open_captions
from vit_jax.data.columns import Columns
from vit_jax.data.media import IMAGES
from vit_jax.data.pose.meshes import Mesh
from vit_jax.data.pose.reading import open_poses
from vit_jax.data.sources.layouts import open_dataset

SCENES = scenes(3)
OBJECTS = [(f"{name}.png", *x) for name, (_, own) in SCENES.items() for x in own]


def photos_with(name, content):
    def write(root):
        save_images(root / "images", SCENES)
        return save(root / name, content)

    return write


def file_for_each(name, describe, **more):
    def write(root):
        save_images(root / "images", SCENES)
        for stem, (pixels, objects) in SCENES.items():
            save(root / name.format(stem), describe(pixels.shape, objects))
        return [root / name.format("s0_0"), *(save(root / k, x) for k, x in more.items())][-1]

    return write


def packed(suffix):
    def write(root):
        save_images(root.with_name("loose"), SCENES)
        photos = [x.read_bytes() for x in sorted(root.with_name("loose").iterdir())]
        root.mkdir()
        if suffix == "npz":
            np.savez(root / "a.npz", images=[x for x, _ in SCENES.values()], labels=[0, 1, 0])
        elif suffix == "parquet":
            pq.write_table(pa.table(dict(image=photos, label=[*"aba"])), root / "a.parquet")
        else:
            parts = [
                ((f"{n}.png", x), (f"{n}.json", b'{"label": %d}' % n)) for n, x in enumerate(photos)
            ]
            write_members(root / "a.tar", [each for pair in parts for each in pair])
        return root / f"a.{suffix}"

    return write


def everything(data):
    return data.classes, {name: [*examples] for name, examples in data.splits.items()}


def objects_by(opener):
    def read(root):
        classes, splits = everything(opener(root, Columns()))
        for _, objects in (each for examples in splits.values() for each in examples):
            assert np.isfinite(objects.boxes).all() and np.isfinite(objects.areas).all()
            own = objects.at(0) if opener is open_tracks else objects
            for index in range(len(own.outlines or ())):
                assert outlines.mask_of(own, index).shape == own.size
        return classes, splits

    return read


def captions(root):
    return everything(open_captions(root, Columns()))


def poses(root):
    return everything(open_poses(root, Columns(), IMAGES))


def packed_examples(root):
    return everything(open_dataset(next(root.iterdir())))


boxes = objects_by(open_boxes)
SENTENCES = [dict(image_id=n, id=n, caption=f"A scene, number {n}.") for n in range(3)]
BOX_ROWS = "".join(f"{x},{y},{','.join(map(str, box))}\n" for x, y, box in OBJECTS)
NAMES = {"data.yaml": "train: images\nnames:\n  0: blue\n  1: red\n"}
# For each: what writes the data set and gives the file to damage, and what reads all of it.
LAYOUTS = {
    "coco": (
        lambda root: write_coco(root, train=3) / "annotations/instances_train2017.json",
        boxes,
    ),
    "voc": (file_for_each("Annotations/{}.xml", as_voc), boxes),
    "yolo": (file_for_each("labels/{}.txt", as_yolo), boxes),
    "yolo's names": (file_for_each("labels/{}.txt", as_yolo, **NAMES), boxes),
    "boxes": (photos_with("boxes.csv", f"file,label,xmin,ymin,xmax,ymax\n{BOX_ROWS}"), boxes),
    "panoptic": (
        lambda root: write_panoptic(root, train=3) / "annotations/panoptic_train2017.json",
        objects_by(open_segments),
    ),
    "youtube-vis": (
        lambda root: save(root / "train.json", as_youtube_vis(root, 2)),
        objects_by(open_tracks),
    ),
    "davis": (
        lambda root: write_davis(root, train=2) / "ImageSets/2017/train.txt",
        objects_by(open_tracks),
    ),
    "joints": (lambda root: write_poses(root, training=3) / "training_xyz.json", poses),
    "cameras": (lambda root: write_poses(root, training=3) / "training_K.json", poses),
    "mesh": (
        lambda root: write_poses(root, training=3) / "hand.obj",
        lambda x: Mesh.read(x / "hand.obj"),
    ),
    "events": (
        lambda root: write_events(root, train=2) / "train.json",
        lambda root: everything(open_events(root, Columns())),
    ),
    "captions": (
        photos_with("captions.csv", 'image,caption\ns0_0.png,"One, two."\ns0_1.png,No.\n'),
        captions,
    ),
    "flickr": (photos_with("a.token.txt", "s0_0.png#0\tOne, two.\ns0_1.png#0\tNo.\n"), captions),
    "coco's captions": (
        photos_with("captions.json", as_coco(SCENES) | {"annotations": SENTENCES}),
        captions,
    ),
    **{suffix: (packed(suffix), packed_examples) for suffix in ("tar", "parquet", "npz")},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", slow_but([*LAYOUTS], 0, 1, 2, 4))
def test_a_damaged_file_of_labels_is_read_or_clearly_refused(name, tmp_path):
    (write, read), root, outcomes = LAYOUTS[name], tmp_path / "data", set()
    sound = (file := write(root)).read_bytes()
    assert is_read(read, root)

    @settings(max_examples=20)
    @given(EDITS)
    def damage_bytes(edits):
        file.write_bytes(edited(sound, edits))
        outcomes.add(is_read(read, root))

    @given(st.data(), VALUES)
    def change_a_value(data, value):
        chosen = list(places(content := json.loads(sound)))
        holder, key = chosen[data.draw(st.sampled_from(range(len(chosen))))]
        holder[key] = value
        file.write_text(json.dumps(content))
        outcomes.add(is_read(read, root))

    damage_bytes()
    if file.suffix == ".json":
        change_a_value()
    assert False in outcomes


@pytest.mark.parametrize("end", ["\r", "\r\n", " \n\n "])
def test_flickrs_lines_may_end_in_any_way(end, tmp_path):
    file = LAYOUTS["flickr"][0](tmp_path)
    expected = captions(tmp_path)
    file.write_bytes(file.read_bytes().replace(b"\n", end.encode()))
    assert captions(tmp_path) == expected
    file.write_text("s0_0.png#0\tOne.\tchecked\n")
    with pytest.raises(UserError, match="line 1 needs"):
        captions(tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("yolo's names", "images", "x" * 5000),
        ("panoptic", '0, "file_name": "s0_0.png", "seg', f'0, "file_name": "{"x" * 5000}", "seg'),
        ("coco's captions", '"s0_0.png"', "null"),
        ("yolo's names", "images", "[[&a [x, x], *a]]"),
    ],
    ids=range(4),
)
def test_a_name_that_no_file_can_have_is_refused(name, old, new, tmp_path):
    (write, read), root = LAYOUTS[name], tmp_path / "data"
    file = write(root)
    file.write_text(file.read_text().replace(old, new))
    assert not is_read(read, root)
