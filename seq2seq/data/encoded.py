"""Sentence pairs as ids, in flat arrays: millions of Python lists would not fit in memory."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from seq2seq.data.parallel import Pairs
from seq2seq.data.vocabulary import Vocabulary

_LINES_AT_ONCE = 100_000


@dataclasses.dataclass(frozen=True)
class EncodedPairs:
    """`starts` and `lengths` [pairs, 2] place each source and target in `ids`, with its end."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def encode(cls, pairs: Pairs, vocabulary: Vocabulary) -> "EncodedPairs":
        lines: Sequence[str] = pairs.sources + pairs.targets
        chunks, counts = [np.zeros(0, np.int32)], []
        for start in range(0, len(lines), _LINES_AT_ONCE):
            encoded = vocabulary.encode(lines[start : start + _LINES_AT_ONCE])
            chunks.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
            counts += [len(ids) for ids in encoded]
        lengths = np.array(counts, np.int64)
        starts = np.cumsum(lengths) - lengths
        return cls(np.concatenate(chunks), starts.reshape(2, -1).T, lengths.reshape(2, -1).T)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        places = zip(self.starts[index], self.lengths[index], strict=True)
        return [self.ids[start : start + length] for start, length in places]

    def take(self, which: np.ndarray) -> "EncodedPairs":
        return EncodedPairs(self.ids, self.starts[which], self.lengths[which])
