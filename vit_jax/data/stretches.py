"""Shuffles and reads consecutive examples together, so that a bucket gets one request for many."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

USUAL = 32  # About 3.5 MB of ImageNet.


def is_remote(source: object) -> bool:
    """Such a source has `fetch(start, stop)`, which gives those examples in memory."""
    return getattr(source, "is_remote", False)


def lanes(size: int, rows: int, length: int, seed: int) -> Callable[[int, int], int]:
    """(step, row) -> an index below `size`, which must be at least `rows`.

    An epoch shuffles the stretches of `length` examples, and cuts that order into a lane for each
    row of the batch. So a host needs only the stretches of its own rows, and the rows of a batch
    come from different places.
    """

    @functools.lru_cache(8)
    def shuffled(epoch: int) -> tuple[np.ndarray, np.ndarray]:
        starts = np.random.default_rng([seed, epoch]).permutation(np.arange(0, size, length))
        lengths = np.minimum(size - starts, length)
        return starts, lengths.cumsum() - lengths

    def index(step: int, row: int) -> int:
        first, stop = row * size // rows, (row + 1) * size // rows
        epoch, along = divmod(step, stop - first)
        starts, places = shuffled(epoch)
        stretch = places.searchsorted(first + along, "right") - 1
        return int(starts[stretch] + first + along - places[stretch])

    return index


class Fetching:
    """`source`, of which it fetches `length` examples at once, and keeps `kept` such stretches."""

    def __init__(self, source: Any, length: int, kept: int) -> None:
        self._source, self._length = source, length
        self._fetcher = functools.lru_cache(kept)(self._new_fetcher)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        along = index % self._length
        lock, fetch = self._fetcher(index - along)
        with lock:  # Threads that read ahead want the same stretch.
            stretch = fetch()
        return stretch[along]

    def _new_fetcher(self, start: int) -> tuple[threading.Lock, Callable[[], Any]]:
        fetch = functools.partial(self._source.fetch, start, start + self._length)
        return threading.Lock(), functools.cache(fetch)
