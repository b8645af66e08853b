"""BERT's pretraining examples: a pair of passages in which some tokens are to be guessed."""

import dataclasses
import math

import numpy as np

from seq2seq.data.documents import Documents
from vit_jax.core.fields import Fields, PositiveShare, Share
from vit_jax.data.loader import Batch
from vit_jax.data.text.wordpiece import WordPiece

SHORTEST_ROW = 5  # Three special tokens, and one of each passage.


class Masking(Fields):
    """Of the tokens to guess, 80% become [MASK], 10% become a random token, and 10% stay."""

    share: PositiveShare = 0.15  # The share of the tokens that the model must guess.
    whole_words: bool = False  # Choose all pieces of a word together.
    short_share: Share = 0.0  # The share of the pairs that get a random, shorter length.

    def slots(self, length: int) -> int:
        """The most tokens that a row has to guess."""
        return math.ceil(self.share * (length - 3))

    def __call__(self, ids: np.ndarray, vocabulary: WordPiece, rng: np.random.Generator) -> Batch:
        """`ids` [T] as shown, and the `positions` and `targets` [M] that `chosen` marks as real."""
        positions = self._choose(ids, vocabulary, rng)
        shown, draws = ids.copy(), rng.random(len(positions))
        shown[positions[draws < 0.8]] = vocabulary.mask
        swapped = positions[draws >= 0.9]
        shown[swapped] = rng.choice(vocabulary.ordinary, len(swapped))
        padded = np.zeros(self.slots(len(ids)), np.int32)
        padded[: len(positions)] = positions
        chosen = np.arange(len(padded)) < len(positions)
        return dict(ids=shown, positions=padded, targets=ids[padded], chosen=chosen)

    def _choose(
        self, ids: np.ndarray, vocabulary: WordPiece, rng: np.random.Generator
    ) -> np.ndarray:
        is_ordinary = (ids[:, None] != vocabulary.specials).all(1)
        places = np.flatnonzero(is_ordinary)
        # Rounded at random, so that the share holds for short rows too.
        count = int(self.share * len(places) + rng.random())
        if not self.whole_words:
            return rng.permutation(places)[:count]
        later, is_adjacent = ids.take(places[1:]), np.diff(places) == 1
        goes_on = vocabulary.goes_on[later] & is_adjacent
        starts = 1 + np.flatnonzero(~goes_on)
        words, chosen = np.split(places, starts), list[int]()
        for index in rng.permutation(len(words)):
            if len(chosen) + len(words[index]) <= count:
                chosen += words[index].tolist()
        return np.array(chosen, int)


@dataclasses.dataclass(frozen=True)
class MaskedPairs:
    """A source of as many rows as the text fills. Its elements are the places to `draw` from."""

    documents: Documents
    vocabulary: WordPiece
    length: int
    masking: Masking = dataclasses.field(default_factory=Masking)

    def __len__(self) -> int:
        return math.ceil(self.documents.tokens / (self.length - 3))

    def __getitem__(self, index: int) -> int:
        return index

    def draw(self, index: int, rng: np.random.Generator) -> Batch:
        """What `Masking` gives, with `segments` [T] and `is_random`."""
        is_random, is_short = rng.random(2) < (0.5, self.masking.short_share)
        length = int(rng.integers(SHORTEST_ROW, self.length + 1)) if is_short else self.length
        place = int((index + rng.random()) / len(self) * (self.documents.tokens - 1))
        row = self.vocabulary.pack(self.documents.pair(place, length, is_random, rng), self.length)
        masked = self.masking(row["ids"], self.vocabulary, rng)
        return {**row, **masked, "is_random": np.int32(is_random)}

    def fixed(self, index: int) -> Batch:
        """The same draw every time, for evaluation."""
        return self.draw(index, np.random.default_rng(index))
