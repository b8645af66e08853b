"""Sentences and their translations. A large corpus lies in the cache, and not in memory."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from vit_jax.data import cache, identities
from vit_jax.data.dataset import NO_MEMORY
from vit_jax.data.manifest import Listed, Manifest
from vit_jax.data.memory import Memory
from vit_jax.data.strings import Strings

_HOLDOUT_SHARE, _HOLDOUT_MOST = 0.05, 1000


@dataclasses.dataclass(frozen=True)
class Pairs(Listed):
    """A pair's identity is its source's. `groups` and `identities` are as in `Manifest`."""

    sources: Sequence[str]
    targets: Sequence[str]
    groups: np.ndarray | None = dataclasses.field(default=None, compare=False)
    identities: np.ndarray | None = dataclasses.field(default=None, compare=False)

    @staticmethod
    def pack(lines: Iterable[str]) -> Iterator[cache.Columns]:
        """Pieces for the cache, from a source, its target, the next source, and so on."""
        return Strings.pack("lines", lines)

    @classmethod
    def unpack(cls, columns: cache.Columns) -> Self:
        lines = Strings.unpack("lines", columns)
        return cls(lines[::2], lines[1::2], columns.get("groups"))

    def __len__(self) -> int:
        return len(self.sources)

    @functools.cached_property
    def manifest(self) -> Manifest:
        if self.identities is not None:
            return Manifest(self.identities, self.groups)
        key = ["sources", self.fingerprint]
        found = cache.cached(key, lambda: [{"identities": identities.of_texts(self.sources)}])
        return Manifest(found["identities"], self.groups)

    def interleaved(self) -> Iterator[str]:
        return itertools.chain.from_iterable(zip(self.sources, self.targets, strict=True))

    def take(self, which: np.ndarray) -> Self:
        sides = Strings.of(self.sources)[which], Strings.of(self.targets)[which]
        groups = None if self.groups is None else self.groups[which]
        return type(self)(*sides, groups, self.manifest.identities[which])

    def hold_out(self, memory: Memory | None = NO_MEMORY) -> tuple[Self, Self]:
        held = held_out(self.sources, self.manifest, _HOLDOUT_SHARE, memory)
        return self.take(~held), self.take(held)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for source, target in zip(self.sources, self.targets, strict=True):
            digest.update(f"{source}\n{target}\n".encode())
        return digest.hexdigest()[:16]


def held_out(
    texts: Sequence[str], manifest: Manifest, share: float, memory: Memory | None
) -> np.ndarray:
    """A mask, by a hash of each example's first text. Examples that share it stay together."""
    hashes = (int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) for text in texts)
    keys = np.fromiter(hashes, np.uint64, len(texts))
    units = Manifest(keys).units() if memory is None else manifest.units(keys)
    order, known = np.argsort(keys, kind="stable"), memory or NO_MEMORY
    return manifest.held_out(order, units, lambda n: min(int(share * n), _HOLDOUT_MOST), known)
