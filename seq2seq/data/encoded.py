"""Sentence pairs as ids, in flat arrays. Those of a large corpus are cached, and mapped."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np

from seq2seq.data.pairs import Pairs
from vit_jax.data import cache
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.data.text.wordpiece import WordPiece

_PAIRS_AT_ONCE = 20_000


@dataclasses.dataclass(frozen=True)
class EncodedPairs:
    """Pair p's source starts at `bounds[2p]` in `ids`, and its target follows.

    Attributes:
      rows: the pairs that this object stands for.
    """

    ids: np.ndarray
    bounds: np.ndarray
    rows: np.ndarray

    @classmethod
    def encode(cls, pairs: Pairs, vocabulary: Vocabulary | WordPiece) -> "EncodedPairs":
        def build() -> Iterator[cache.Columns]:
            yield {"ids": np.zeros(0, np.int32), "bounds": np.zeros(1, np.int64)}
            lines, end = pairs.interleaved(), 0
            while encoded := vocabulary.encode(list(itertools.islice(lines, 2 * _PAIRS_AT_ONCE))):
                bounds = end + np.cumsum([len(ids) for ids in encoded], dtype=np.int64)
                end = int(bounds[-1])
                yield {"ids": np.fromiter(itertools.chain(*encoded), np.int32), "bounds": bounds}

        key = ["encoded", pairs.fingerprint, hashlib.sha256(vocabulary.model).hexdigest()]
        columns = cache.cached(key, build)
        return cls(columns["ids"], columns["bounds"], np.arange(len(pairs), dtype=np.int32))

    @property
    def lengths(self) -> np.ndarray:
        """[pairs, 2]"""
        return np.diff(self.bounds).astype(np.int32).reshape(-1, 2)[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        start, middle, stop = self.bounds[2 * self.rows[index] :][:3]
        return [self.ids[start:middle], self.ids[middle:stop]]

    def take(self, which: np.ndarray) -> "EncodedPairs":
        return EncodedPairs(self.ids, self.bounds, self.rows[which])
