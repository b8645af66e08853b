"""Documents as ids in mapped files, and the pairs of passages that BERT is pretrained on."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from seq2seq.data.plain_text import PlainText
from seq2seq.data.wordpiece import WordPiece
from vit_jax import hosts
from vit_jax.data import cache
from vit_jax.errors import UserError

_CHARACTERS_AT_ONCE = 2**19
_HOLDOUT_SHARE, _HOLDOUT_MOST_TOKENS = 0.05, 500_000


@dataclasses.dataclass(frozen=True)
class Documents:
    """`sentences` and `bounds` are where sentences and documents start in `ids`, and the end."""

    ids: np.ndarray
    sentences: np.ndarray
    bounds: np.ndarray

    @classmethod
    def encode(cls, text: PlainText, vocabulary: WordPiece) -> "Documents":
        key = ["documents", text.stamps(), hashlib.sha256(vocabulary.model).hexdigest()]
        documents = cls(**cache.cached(key, lambda: _columns(text, vocabulary)))
        if (count := len(documents.bounds) - 1) < 2:
            raise UserError(
                f"There are {count} document(s) in {text.name}, and a random sequel needs another. "
                "Put a blank line between documents, or each in a file."
            )
        return documents

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    @property
    def fingerprint(self) -> str:
        ids = self.ids[self.bounds[0] : self.bounds[-1] : self.tokens // 1000 + 1]
        return hashlib.sha256(str(self.tokens).encode() + ids.tobytes()).hexdigest()[:16]

    def hold_out(self) -> tuple["Documents", "Documents | None"]:
        """(the rest, the last documents). Each side needs two."""
        if len(self.bounds) < 5:
            return self, None
        held = min(int(_HOLDOUT_SHARE * self.tokens), _HOLDOUT_MOST_TOKENS)
        cut = np.searchsorted(self.bounds, self.bounds[-1] - held).clip(2, len(self.bounds) - 3)
        parts = self.bounds[: cut + 1], self.bounds[cut:]
        rest, last = (dataclasses.replace(self, bounds=each) for each in parts)
        return rest, last

    def pair(
        self, place: int, length: int, is_random: bool, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Two passages for a row of `length`, the first from around the token `place`.

        They meet between sentences, or within one if there is no other.
        """
        size, place = length - 3, self.bounds[0] + place
        first, last = self._around(self.bounds, place)
        start = self._around(self.sentences, place)[0]
        start = min(start if place - start < size else place, max(last - size, first))
        stop = min(start + size, last)
        low, high = np.searchsorted(self.sentences, [start + 1, stop])
        is_between = high > low
        middle = (
            self.sentences[rng.integers(low, high)] if is_between else rng.integers(start + 1, stop)
        )
        if not is_random:
            return [self.ids[start:middle], self.ids[middle:stop]]
        elsewhere = self.bounds[0] + rng.integers(self.tokens - (last - first))
        elsewhere += (last - first) * (elsewhere >= first)
        return [self.ids[start:middle], self._stand_in(elsewhere, int(stop - middle), is_between)]

    def _stand_in(self, place: int, size: int, opens_sentence: bool) -> np.ndarray:
        """It is as long as the true sequel and starts as that does, or it would be told by that."""
        first, last = self._around(self.bounds, place)
        start = min(place, max(last - size, first))
        start = self._around(self.sentences, start)[0] if opens_sentence else start
        return self.ids[start : min(start + size, last)]

    @staticmethod
    def _around(bounds: np.ndarray, place: int) -> tuple[int, int]:
        index = np.searchsorted(bounds, place, "right")
        return bounds[index - 1], bounds[index]


def _columns(text: PlainText, vocabulary: WordPiece) -> Iterator[cache.Columns]:
    kind = np.uint16 if len(vocabulary) <= 2**16 else np.int32
    yield dict(ids=np.zeros(0, kind), sentences=np.zeros(1, np.int64), bounds=np.zeros(1, np.int64))
    end, opened = 0, 0
    for chunk in _chunks(hosts.progress(text.sentences(), "Encoding")):
        encoded, sentences, bounds = vocabulary.encode([each or "" for each in chunk]), [], []
        for sentence, ids in zip(chunk, encoded, strict=True):
            if ids:
                sentences.append(end := end + len(ids))
            elif sentence is None and end > opened + 1:  # A lone token joins the next document.
                bounds.append(opened := end)
        yield dict(
            ids=np.fromiter(itertools.chain(*encoded), kind),
            sentences=np.array(sentences, np.int64),
            bounds=np.array(bounds, np.int64),
        )


def _chunks(sentences: Iterable[str | None]) -> Iterator[list[str | None]]:
    chunk, size = [], 0
    for sentence in sentences:
        chunk.append(sentence)
        if (size := size + len(sentence or "") + 1) >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    yield chunk
