"""What a mask's pixels mean: indices, or the conventions of Cityscapes and ADE20K."""

import dataclasses
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.dataset import NO_LABEL
from vit_jax.data.names import class_name, is_numeral
from vit_jax.data.sources.class_lists import Colour
from vit_jax.io.text_files import read_text

UNKNOWN = -2  # For a value that is neither a class nor ignored.

VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
# By the data set's own ids. All others, up to 33, are not evaluated.
_CITYSCAPES: dict[int, tuple[str, Colour]] = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}


@dataclasses.dataclass(frozen=True)
class Coding:
    """
    Attributes:
      table: for each value of a mask, its class, `NO_LABEL` or `UNKNOWN`.
      colours: by class, to draw with.
    """

    classes: tuple[str, ...]
    table: np.ndarray
    colours: tuple[Colour, ...] | None = None

    @property
    def ignored_class(self) -> int | None:
        """The class that no value maps to, since its index is the ignored label."""
        return min(set(range(len(self.classes))) - set(self.table.tolist()), default=None)

    def classes_of(self, values: np.ndarray) -> np.ndarray:
        return np.append(self.table, UNKNOWN).astype(np.int16)[values.clip(-1, len(self.table))]


def plain(names: list[str], colours: list[Colour] | None, ignore_label: int | None) -> Coding:
    """A value is the index of its class. An ignored last class, such as "void", is left out."""
    count = len(names) - (ignore_label == len(names) - 1)
    table = np.full(max(count, (ignore_label or 0) + 1), UNKNOWN)
    table[:count] = np.arange(count)
    if ignore_label is not None:
        table[ignore_label] = NO_LABEL
    return Coding(tuple(names[:count]), table, tuple(colours[:count]) if colours else None)


def black_and_white(names: list[str]) -> Coding:
    return Coding(tuple(names), np.array([0, *[UNKNOWN] * 254, 1]))


def cityscapes() -> Coding:
    table = np.full(34, NO_LABEL)
    table[list(_CITYSCAPES)] = np.arange(len(_CITYSCAPES))
    names, colours = zip(*_CITYSCAPES.values(), strict=True)
    return Coding(names, table, colours)


def ade20k(info: Path) -> Coding:
    """0 is ignored, and the classes count from 1. `info` is its `objectInfo150.txt`."""
    names = [str(index) for index in range(150)]
    if info.exists():
        rows = [line.split(None, 4) for line in read_text(info).splitlines()]
        rows = [row for row in rows if row and is_numeral(row[0])]
        if len(rows) != 150 or any(len(row) < 5 for row in rows):
            raise UserError(f"{info} must have 150 rows of five columns.")
        names = [class_name(row[4]) for row in rows]
    return Coding(tuple(names), np.arange(151) - 1)
