"""Groups examples by length, so that few shapes are compiled and little of a batch is padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar

import grain
import numpy as np

from vit_jax.core.log import log
from vit_jax.core.tokens import pad
from vit_jax.data.loader import Batch, Source, training_batches

_GOOD_PADDING = 0.19
MOST_BUCKETS = 16

Shape = tuple[int, ...]  # The length that each side of an example is padded to.


class Bucket(Source, Protocol):
    @property
    def lengths(self) -> np.ndarray:
        """[examples, sides]"""

    def take(self, which: np.ndarray) -> Self: ...


B = TypeVar("B", bound=Bucket)


def into_buckets(examples: B, unit: str, most: int = MOST_BUCKETS) -> list[B]:
    buckets = [examples.take(members) for members in choose_buckets(examples.lengths, most)]
    log.info(
        f"{len(examples):,} {unit} in {len(buckets)} length bucket(s), with "
        f"{padding_share(buckets):.1%} of padding."
    )
    return buckets


def choose_buckets(lengths: np.ndarray, most: int = MOST_BUCKETS) -> list[np.ndarray]:
    """Lengths [examples, sides] -> each bucket's indices. It cuts until under 19% is padding.

    Each round makes the one cut, by the length of one side or of the longest,
    that saves the most padding.
    """
    # Counted in a table of all shapes: sorting millions of rows would take a minute.
    table = tuple(lengths.max(0) + 1)
    cells = np.ravel_multi_index(tuple(lengths.T), table)
    counts = np.bincount(cells)
    used = np.flatnonzero(counts)
    shapes, counts = np.column_stack(np.unravel_index(used, table)), counts[used]
    keys = np.column_stack([shapes, shapes.max(1)]).T

    def cost(members: np.ndarray) -> int:
        return counts[members].sum() * shapes[members].max(0).sum()

    def best_cut(members: np.ndarray) -> tuple[int, list[np.ndarray]]:
        cuts = [
            [members[key <= value], members[key > value]]
            for key in keys[:, members]
            for value in np.unique(key)[:-1]
        ]
        parts = min(cuts, key=lambda parts: sum(map(cost, parts)), default=[members])
        return cost(members) - sum(map(cost, parts)), parts

    buckets = [np.arange(len(shapes))]
    while len(buckets) < most:
        if 1 - lengths.sum() / sum(map(cost, buckets)) < _GOOD_PADDING:
            break
        cuts = [best_cut(bucket) for bucket in buckets]
        best = max(range(len(cuts)), key=lambda index: cuts[index][0])
        buckets[best : best + 1] = cuts[best][1]
    return [np.flatnonzero(np.isin(cells, used[bucket])) for bucket in buckets]


def shape_of(bucket: Bucket) -> Shape:
    return tuple(bucket.lengths.max(0).tolist())


def padding_share(buckets: Sequence[Bucket]) -> float:
    real = sum(bucket.lengths.sum() for bucket in buckets)
    return 1 - real / sum(len(bucket) * sum(shape_of(bucket)) for bucket in buckets)


def padded(shape: Shape, pair: Sequence[np.ndarray], *_: object) -> Batch:
    return {"source": pad(pair[0], shape[0]), "target": pad(pair[1], shape[1])}


def bucketed_batches(
    buckets: Sequence[Bucket], *, batch: int, seed: int, to_row: Callable[..., Batch] = padded
) -> grain.MapDataset[Batch]:
    """The buckets take turns in proportion to their sizes, so each example comes equally often."""
    streams = [
        training_batches(each, functools.partial(to_row, shape_of(each)), batch=batch, seed=seed)
        for each in buckets
    ]
    return grain.MapDataset.mix(streams, [len(bucket) for bucket in buckets])
