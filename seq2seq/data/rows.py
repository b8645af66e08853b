"""Labelled texts as rows of BERT's input."""

import dataclasses

import numpy as np

from seq2seq.data.encoded import EncodedPairs
from seq2seq.data.labelled import Labelled
from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.loader import Batch
from vit_jax.data.text.wordpiece import WordPiece


@dataclasses.dataclass(frozen=True)
class Rows:
    """An element has `ids` and `segments` [length], and its `label`."""

    texts: EncodedPairs
    labels: np.ndarray
    vocabulary: WordPiece
    sides: int
    length: int

    @classmethod
    def encode(
        cls, data: Labelled, labels: np.ndarray, vocabulary: WordPiece, length: int
    ) -> "Rows":
        texts = EncodedPairs.encode(data.texts, vocabulary)
        rows = cls(texts, labels, vocabulary, 1 + data.is_paired, length)
        examples = f"the {len(rows):,} examples in {data.name}"
        if empty := np.sum(texts.lengths[:, : rows.sides].min(1, initial=1) == 0):
            if 2 * empty > len(rows):
                raise UserError(f"Most texts in {data.name} are empty. See text_columns.")
            log.warning(f"{empty:,} of {examples} have an empty text.")
        if long := rows.truncated:
            log.warning(f"Truncated {long:,} of {examples} to {length} tokens. See max_length.")
        return rows

    @property
    def lengths(self) -> np.ndarray:
        """[rows, 1], without padding."""
        return np.minimum(self._wanted, self.length)[:, None]

    @property
    def truncated(self) -> int:
        return int(np.sum(self._wanted > self.length))

    @property
    def _wanted(self) -> np.ndarray:
        return self.texts.lengths.sum(1) + self.vocabulary.framing(self.sides)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        row = self.vocabulary.pack(self.texts[index][: self.sides], self.length)
        return {**row, "label": self.labels[index]}

    def take(self, which: np.ndarray) -> "Rows":
        """The chosen rows, padded only to the longest of them."""
        length = int(self.lengths[which].max())
        return Rows(self.texts.take(which), self.labels[which], self.vocabulary, self.sides, length)
