"""Panoptic quality (Kirillov et al., 2019), as COCO's panopticapi counts it."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.objects import Objects


class Segments(NamedTuple):
    """`numbers` [H, W] count from 1 into `labels` and `crowds`; 0 is for pixels of no segment."""

    numbers: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray

    @classmethod
    def of(cls, objects: Objects) -> "Segments":
        numbers = np.zeros(objects.size, np.int32)
        for n in range(len(objects.labels)):
            numbers[outlines.mask_of(objects, n) > 0] = n + 1
        return cls(numbers, objects.labels, objects.ignored)


def tally(truth: Segments, found: Segments) -> dict[int, np.ndarray]:
    """For each class: the matches, their summed IoU, the false alarms and the misses."""
    shape = len(truth.labels) + 1, len(found.labels) + 1
    pairs = truth.numbers.astype(np.int64) * shape[1] + found.numbers
    table = np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)
    shared, on_void, areas = table[1:, 1:], table[0, 1:], table[:, 1:].sum(0)
    unions = table[1:].sum(1)[:, None] + areas - shared - on_void
    overlaps, same = shared / np.maximum(unions, 1), truth.labels[:, None] == found.labels
    matched = same & ~truth.crowds[:, None] & (overlaps > 0.5)
    counts = collections.defaultdict[int, Any](lambda: np.zeros(4))
    for n, label in enumerate(truth.labels.tolist()):
        if not truth.crowds[n]:
            counts[label] += (
                matched[n].any(),
                overlaps[n, matched[n]].sum(),
                0,
                not matched[n].any(),
            )
    # Of several crowds of one class, the reference knows only the last.
    crowds = {label: n for n, label in enumerate(truth.labels.tolist()) if truth.crowds[n]}
    for n, label in enumerate(found.labels.tolist()):
        excused = on_void[n] + (shared[crowds[label], n] if label in crowds else 0)
        if not matched[:, n].any() and excused <= areas[n] / 2:
            counts[label][2] += 1
    return counts


def quality(
    tallies: Sequence[Mapping[int, np.ndarray]], names: Sequence[str], stuff: Collection[str]
) -> dict[str, Any]:
    """`pq`, and its two factors `sq` and `rq`, as means over the classes that occur."""
    totals = collections.defaultdict[str, Any](lambda: np.zeros(4))
    for label, counts in (item for each in tallies for item in each.items()):
        totals[names[label]] += counts
    sq = {name: x[1] / max(x[0], 1) for name, x in totals.items()}
    rq = {name: x[0] / (x[0] + (x[2] + x[3]) / 2) for name, x in totals.items()}
    pq = {name: float(sq[name] * rq[name]) for name in sorted(totals)}
    groups = dict(pq=[*pq.values()], sq=[*sq.values()], rq=[*rq.values()])
    groups["pq_things"] = [x for name, x in pq.items() if name not in stuff]
    groups["pq_stuff"] = [x for name, x in pq.items() if name in stuff]
    return {k: float(np.mean(x)) if x else np.nan for k, x in groups.items()} | {"class_pq": pq}
