"""An image's objects: as a reader finds them, and as they are once checked."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco_masks

from vit_jax.core.errors import UserError
from vit_jax.io.table import as_number


class Painted(NamedTuple):
    """The pixels of a PNG whose colour, as R + 256 G + 65536 B, is `number`."""

    file: str
    number: int


class Entry(NamedTuple):
    """One object in a file of labels.

    Attributes:
      box: (x0, y0, x1, y1).
      ignored: a crowd, or one that is marked as difficult.
      outline: its mask, as COCO's polygons or run lengths, or `Painted`.
      area: in pixels, if the file states it.
    """

    name: str
    box: Sequence[float]
    ignored: bool = False
    outline: Any = None
    area: float | None = None


class Labelled(NamedTuple):
    """One image in a file of labels.

    Attributes:
      source: that file.
      size: the width and the height that it states, if it does.
      relative: the coordinates run from 0 to 1.
      frames: of the video that `file` begins. Each entry's outline is then a list, with run lengths
        or None for each frame.
    """

    file: str
    split: str
    entries: list[Entry]
    source: str
    size: tuple[float, float] | None = None
    relative: bool = False
    group: str = ""
    frames: Sequence[str] = ()


@dataclasses.dataclass
class Reading:
    """What a reader gives.

    Attributes:
      classes: the names that the data lists, in its order, with the number of each.
      stuff: the classes without objects of their own, such as the sky.
      notes: what the user is to be told.
      frame: "upright" if the layout says that boxes are drawn on the image as a viewer shows it.
    """

    layout: str
    images: list[Labelled]
    classes: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    frame: str | None = None
    stuff: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, slots=True)
class Objects:
    """Of one image.

    Attributes:
      size: its height and width when upright.
      boxes: float32 [n, 4], in its pixels.
      labels, ignored, areas: [n] each. An ignored object is not trained on, and finding it is
        neither right nor wrong.
      outlines: as in `Entry`, if all objects have one.
      orientation: the EXIF tag that turns the outlines upright.
    """

    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    areas: np.ndarray
    outlines: Sequence[Any] | None = None
    orientation: int = 1

    def relabel(self, new_index: np.ndarray) -> Self:
        return dataclasses.replace(self, labels=new_index[self.labels].astype(np.int32))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        """Its classes, as for an image with several labels."""
        return self.labels


@dataclasses.dataclass(frozen=True, slots=True)
class Tracks(Objects):
    """The objects of a video. Each outline is a list, with run lengths or None for each frame."""

    frames: Sequence[str] = ()

    def at(self, moment: int) -> Objects:
        """Those of one frame. Each one's label is the number of its track."""
        shown = {n: x[moment] for n, x in enumerate(self.outlines or ()) if x[moment]}
        places, masks = np.array([*shown], np.int32), [*shown.values()]
        boxes = np.array([coco_masks.toBbox(x) for x in masks], np.float32).reshape(-1, 4)
        more = self.ignored[places], self.areas[places], masks
        return Objects(self.size, to_corners(boxes, "xywh"), places, *more)


def numbers(cells: Sequence[Any], where: str) -> list[float]:
    found = [x if type(x) is int else as_number(str(x).strip()) for x in cells]
    if None in found:
        wrong = cells[found.index(None)]
        raise UserError(f"{where} has {str(wrong)[:40]!r} where a box needs a number.")
    return [float(x or 0) for x in found]


def to_corners(values: np.ndarray, form: str) -> np.ndarray:
    """[..., 4] in one of `FORMS`."""
    first, second = values[..., :2], values[..., 2:]
    return np.concatenate(FORMS[form](first, second), -1)


FORMS: dict[str, Any] = {
    "xyxy": lambda first, second: (first, second),
    "xywh": lambda first, second: (first, first + second),
    "cxcywh": lambda first, second: (first - second / 2, first + second / 2),
    "yxyx": lambda first, second: (first[..., ::-1], second[..., ::-1]),
}
