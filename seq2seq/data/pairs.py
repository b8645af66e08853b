"""Sentences and their translations. A large corpus lies in the cache, and not in memory."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from vit_jax.data import cache
from vit_jax.data.strings import Strings

_HOLDOUT_SHARE, _HOLDOUT_MOST = 0.05, 1000


@dataclasses.dataclass(frozen=True)
class Pairs:
    sources: Sequence[str]
    targets: Sequence[str]

    @classmethod
    def cached(cls, key: Any, read: Callable[[], Iterable[str]]) -> "Pairs":
        """`read` gives a source, its target, the next source, and so on."""
        columns = cache.cached(["pairs", key], lambda: Strings.pack("lines", read()))
        lines = Strings.unpack("lines", columns)
        return cls(lines[::2], lines[1::2])

    def __len__(self) -> int:
        return len(self.sources)

    def interleaved(self) -> Iterator[str]:
        return itertools.chain.from_iterable(zip(self.sources, self.targets, strict=True))

    def take(self, which: np.ndarray) -> "Pairs":
        return Pairs(Strings.of(self.sources)[which], Strings.of(self.targets)[which])

    def hold_out(self) -> tuple["Pairs", "Pairs"]:
        """(the rest, a slice)."""
        held = self.held_out(_HOLDOUT_SHARE)
        return self.take(~held), self.take(held)

    def held_out(self, share: float) -> np.ndarray:
        """A mask, by a hash of the source, so that its duplicates go with it."""
        hashes = (hashlib.sha256(line.encode()).digest()[:8] for line in self.sources)
        keys = np.fromiter(hashes, "S8", len(self))
        distinct = np.unique(keys)
        count = min(int(share * len(distinct)), _HOLDOUT_MOST)
        return np.isin(keys, distinct[:count])

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for source, target in zip(self.sources, self.targets, strict=True):
            digest.update(f"{source}\n{target}\n".encode())
        return digest.hexdigest()[:16]
