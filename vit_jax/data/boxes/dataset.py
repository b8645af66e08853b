"""Opens a data set of boxes, in whichever layout it has."""

import dataclasses
import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data import identities
from vit_jax.data.boxes.framing import frame
from vit_jax.data.boxes.layouts import coco, numbered, panoptic, tables, tracks, voc, yolo
from vit_jax.data.boxes.layouts.files import Files, left_out
from vit_jax.data.boxes.objects import Labelled, Objects, Reading
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.names import check_classes, is_numeral, sort_classes
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.strings import Strings
from vit_jax.data.targeted import TargetedExamples

ROLES = ("file", "label", "split", "group", "box", "frame")

_LAYOUTS = (
    "Boxes come from COCO's JSON, Pascal VOC's XML, YOLO's text files, a table with a row for each "
    "box, or images/ with masks/ that number their objects."
)
_BESIDE = (".json", ".yaml", ".yml", ".names")  # What may lie beside the only folder.
_READERS = coco, voc, yolo, tables


class BoxedExamples(TargetedExamples):
    """A sequence of (a file, its `Objects`). `labels` has each one's rarest class."""

    @property
    def objects(self) -> Sequence[Objects]:
        return self.targets

    def relabel(self, new_index: np.ndarray) -> Self:
        return dataclasses.replace(self, targets=[x.relabel(new_index) for x in self.objects])

    def classes_present(self) -> np.ndarray:
        return np.unique(self.every_label())

    def every_label(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int32), *(each.labels for each in self.objects)])

    @property
    def most_objects(self) -> int:
        """In one image, without the ignored ones."""
        return max((int((~each.ignored).sum()) for each in self.objects), default=0)

    def without_masks(self) -> list[str]:
        """The images in which some object has none."""
        return [self.images[n] for n, each in enumerate(self.objects) if each.outlines is None]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint().encode())
        for each in self.objects:
            digest.update(each.boxes.tobytes())
        return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxedDataset(Dataset):
    """`ids` has the data's own number for each class. `stuff` is as in `Reading`."""

    ids: Mapping[str, int]
    stuff: Collection[str] = ()


def open_boxes(name: Any, columns: Columns) -> BoxedDataset:
    files = _files_of(name, columns, _LAYOUTS)
    readers = [reader for reader in _READERS if reader.recognises(files)] or [numbered]
    if not (reading := next(filter(None, (reader.read(files) for reader in readers)), None)):
        raise UserError(f"Found no boxes in {files.path}. {_LAYOUTS}")
    return _as_dataset(reading, files, frame)


def open_segments(name: Any, columns: Columns) -> BoxedDataset:
    """Each segment is an object, that of stuff too."""
    if not (reading := panoptic.read(files := _files_of(name, columns, panoptic.LAYOUTS))):
        raise UserError(f"Found no segments in {files.path}. {panoptic.LAYOUTS}")
    return _as_dataset(reading, files, frame)


def open_tracks(name: Any, columns: Columns) -> BoxedDataset:
    """An example is a video's first frame, with its `Tracks`."""
    if not (reading := tracks.read(files := _files_of(name, columns, tracks.LAYOUTS))):
        raise UserError(f"Found no videos with masks in {files.path}. {tracks.LAYOUTS}")
    return _as_dataset(reading, files, tracks.frame)


def _as_dataset(reading: Reading, files: Files, frame: Any) -> BoxedDataset:
    columns = files.columns
    where = str(files.path)
    unused = columns.given.keys() - {*reading.columns, "frame", "split" * columns.is_unsplit}
    Columns({role: columns.given[role] for role in unused}).refuse_for(where)
    unlisted = [each.file for each in reading.images if not each.split]
    reading.notes += left_out("Images that are in no list of a split, and are left out", unlisted)
    reading.images = [each for each in reading.images if each.split]
    classes = _classes(reading, where)
    objects = frame(reading, {name: n for n, name in enumerate(classes)}, columns)
    count, empty = sum(len(x.labels) for x in objects), sum(not len(x.labels) for x in objects)
    notes = f"Objects: {count:,}. Images without any: {empty:,}.", *reading.notes
    usual = {name: int(name) if is_numeral(name) else n for n, name in enumerate(classes)}
    ids = {name: reading.classes.get(name, number) for name, number in usual.items()}
    about: Any = dict(layout=reading.layout, columns=reading.columns, notes=notes, ids=ids)
    splits = _splits(reading.images, objects, len(classes))
    return BoxedDataset(where, splits, classes, stuff=reading.stuff & {*classes}, **about)


def has_boxes(name: Any) -> bool:
    """Whether it looks so, even if the files have faults. Numbered masks could be classes."""
    files = _is_path(name) and _files_of(name, Columns(), _LAYOUTS)
    return bool(files and any(reader.recognises(files) for reader in _READERS))


def _is_path(name: Any) -> bool:
    return isinstance(name, str | os.PathLike) and name != "digits" and not is_tfds(name)


def _files_of(name: Any, columns: Columns, layouts: str) -> Files:
    if not _is_path(name):
        raise UserError(f"This data must be a folder or a file. {layouts}")
    return Files(locate(name, layouts, labels=_BESIDE), columns)


def _splits(
    images: Sequence[Labelled], objects: Sequence[Objects], classes: int
) -> dict[str, BoxedExamples]:
    counts = np.bincount(np.concatenate([each.labels for each in objects]))
    rarest = [min(x.labels.tolist(), key=counts.__getitem__, default=classes) for x in objects]
    splits = {}
    for split in ("all", "train", "val", "test"):
        if own := [n for n, image in enumerate(images) if image.split == split]:
            groups = [images[n].group for n in own]
            splits[split] = BoxedExamples(
                Strings.of(images[n].file for n in own),
                np.array([rarest[n] for n in own], np.int32),
                identities.of_groups(groups) if any(groups) else None,
                targets=[objects[n] for n in own],
            )
    return splits


def _classes(reading: Reading, where: str) -> tuple[str, ...]:
    """Those that some object has: in the order of the data's numbers, or else sorted."""
    used = {entry.name: image for image in reading.images for entry in image.entries}
    if not used:
        raise UserError(f"No image of {where} has an object.")
    if "" in used:
        raise UserError(f"An object of {used[''].file} has no class in {used[''].source}.")
    if not reading.classes:
        check_classes(used, where)
        return tuple(sort_classes(used))
    if unused := [name for name in reading.classes if name not in used]:
        reading.notes.append(f"Classes that no object has, and are left out: {a_few(unused)}.")
    return tuple(sorted(used, key=reading.classes.__getitem__))
