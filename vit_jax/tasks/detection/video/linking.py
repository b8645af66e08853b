"""Joins what a model finds in overlapping clips into the tracks of a whole video."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks
from scipy.optimize import linear_sum_assignment

from vit_jax.data.boxes import outlines
from vit_jax.tasks.common.predictor import Result

_STRIDE = 4  # The pixels of one cell of a mask.
_LEAST_OVERLAP = 0.1  # The IoU in the shared frames, for a track to go on.


class Sighting(NamedTuple):
    chances: np.ndarray
    box: list[int]
    mask: Any


def clip_starts(length: int, frames: int) -> list[int]:
    """Neighbours share a third of their frames. The last clip ends with the video."""
    last, step = max(length - frames, 0), max(frames - max(frames // 3, 1), 1)
    return [*range(0, last, step), last]


def clip_at(start: int, length: int, frames: int) -> list[int]:
    """A video that is too short repeats its last frame."""
    return [min(start + n, length - 1) for n in range(frames)]


class Linker:
    """For a video of `length` frames of that `size`. Add its clips in order."""

    def __init__(self, length: int, size: tuple[int, int]) -> None:
        self._length, self._size = length, size
        self._tracks: list[dict[int, Sighting]] = []

    def add(self, start: int, found: Mapping[str, np.ndarray], seen: Any) -> None:
        """`seen` is the size at which the model saw the frames."""
        scale = np.tile(np.divide(self._size, seen)[::-1], 2)
        canvas = scale * (0, 0, *_STRIDE * np.array(found["masks"].shape[:-3:-1]))
        new = collections.defaultdict[int, dict[int, Sighting]](dict)
        is_shown = found["chances"][: self._length - start, :, -1] < 0.5
        for at in map(tuple, np.argwhere(is_shown).tolist()):
            if (mask := outlines.pasted(found["masks"][at], canvas, self._size)).any():
                box, chances = outlines.box_around(mask), found["chances"][at][:-1]
                new[at[1]][start + at[0]] = Sighting(chances, box, outlines.as_run_lengths(mask))
        recent = [track for track in self._tracks if max(track) >= start]
        shared = range(start, max(map(max, recent), default=0) + 1)
        parts = [*new.values()]
        overlaps = np.array([[_overlap(x, y, shared) for y in parts] for x in recent])
        overlaps, linked = overlaps.reshape(len(recent), len(parts)), set()
        for old, part in zip(*linear_sum_assignment(-overlaps), strict=True):
            if overlaps[old, part] >= _LEAST_OVERLAP:
                recent[old] |= parts[part] | recent[old]
                linked.add(part)
        self._tracks += [part for n, part in enumerate(parts) if n not in linked]

    def tracks(self, names: Sequence[str], least: float = 0) -> list[Result]:
        """The best first. A track's class is its frames' vote, and its score their mean chance."""
        found = []
        for track in self._tracks:
            chances = np.array([each.chances for each in track.values()])
            label = int(np.bincount(chances.argmax(1)).argmax())
            named = dict(index=label, label=names[label], score=float(chances[:, label].mean()))
            each = [track.get(moment) for moment in range(self._length)]
            found.append(
                named | dict(boxes=[x and x.box for x in each], masks=[x and x.mask for x in each])
            )
        return sorted((x for x in found if x["score"] >= least), key=lambda x: -x["score"])  # type: ignore[operator]


def shared_and_joint(first: Sequence[Any], second: Sequence[Any]) -> np.ndarray:
    """[frames, 2]: the pixels of both and of either, for two lists of run lengths or None."""

    def areas(*pair: Any) -> tuple[int, int]:
        shared = coco_masks.area(coco_masks.merge([*pair], intersect=True)) if all(pair) else 0
        return int(shared), sum(int(coco_masks.area(x)) for x in pair if x) - int(shared)

    return np.array([areas(*pair) for pair in zip(first, second, strict=True)]).reshape(-1, 2)


def _overlap(
    first: Mapping[int, Sighting], second: Mapping[int, Sighting], moments: range
) -> float:
    masks = ([x[n].mask if n in x else None for n in moments] for x in (first, second))
    shared, joint = shared_and_joint(*masks).sum(0)
    return shared / max(joint, 1)
