"""Documents as ids in mapped files, and the pairs of passages that BERT is pretrained on."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import numpy as np

from seq2seq.data.plain_text import PlainText, choose_split
from vit_jax.core.errors import UserError
from vit_jax.data import cache
from vit_jax.data.identities import of_bytes
from vit_jax.data.manifest import Listed, Manifest
from vit_jax.data.memory import Memory
from vit_jax.data.summary import Summary
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.io.files import PathLike
from vit_jax.runtime import hosts

_CHARACTERS_AT_ONCE = 2**19
_HOLDOUT_SHARE, _HOLDOUT_MOST_TOKENS = 0.05, 500_000


@dataclasses.dataclass(frozen=True)
class Documents(Listed):
    """`sentences` and `bounds` are where sentences and documents start in `ids`, and the end.

    A document's identity is the hash of its tokens.
    """

    ids: np.ndarray
    sentences: np.ndarray
    bounds: np.ndarray
    identities: np.ndarray

    @classmethod
    def encode(cls, text: PlainText, vocabulary: WordPiece) -> "Documents":
        key = ["documents", text.stamps(), hashlib.sha256(vocabulary.model).hexdigest()]
        columns = cache.cached(key, lambda: _columns(text, vocabulary))
        parts = (columns["ids"][a:b].tobytes() for a, b in itertools.pairwise(columns["bounds"]))
        known = cache.cached([*key, "identities"], lambda: [{"identities": of_bytes(parts)}])
        documents = cls(**columns, **known)
        if (count := len(documents)) < 2:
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

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.identities)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def take(self, which: np.ndarray) -> Self:
        """It copies the tokens, so use it only for small selections such as a holdout."""
        spans = np.stack([self.bounds[:-1], self.bounds[1:]], 1)[which]
        bounds = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))
        ids, sentences = [self.ids[:0]], [bounds[-1:]]
        for (start, stop), first in zip(spans, bounds, strict=False):
            low, high = np.searchsorted(self.sentences, [start, stop])
            ids.append(self.ids[start:stop])
            sentences.append(self.sentences[low:high] - start + first)
        starts = np.sort(np.concatenate(sentences))
        return type(self)(np.concatenate(ids), starts, bounds, self.identities[which])

    def hold_out(self, memory: Memory | None = None) -> tuple[Self, Self]:
        """(the rest, the last documents). Each side needs two, or else nothing is held out.

        The rest must be contiguous, so `memory` is not used: `unseen` drops what was trained on.
        """
        cut = len(self)
        if len(self) >= 4:
            held = min(int(_HOLDOUT_SHARE * self.tokens), _HOLDOUT_MOST_TOKENS)
            cut = np.searchsorted(self.bounds, self.bounds[-1] - held).clip(2, len(self) - 2)
        rest = type(self)(self.ids, self.sentences, self.bounds[: cut + 1], self.identities[:cut])
        last = type(self)(self.ids, self.sentences, self.bounds[cut:], self.identities[cut:])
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
        """A random sequel. It is as long as the true one and starts alike, to give no clue."""
        first, last = self._around(self.bounds, place)
        start = min(place, max(last - size, first))
        start = self._around(self.sentences, start)[0] if opens_sentence else start
        return self.ids[start : min(start + size, last)]

    @staticmethod
    def _around(bounds: np.ndarray, place: int) -> tuple[int, int]:
        index = np.searchsorted(bounds, place, "right")
        return bounds[index - 1], bounds[index]


class DocumentSet:
    """Plain text by split, encoded as it is asked for."""

    def __init__(
        self, name: PathLike, texts: Mapping[str, PlainText], vocabulary: WordPiece
    ) -> None:
        self.name, self.splits = os.fspath(name), list(texts)
        self._texts, self._vocabulary = texts, vocabulary

    def read(self, split: str) -> Documents:
        return Documents.encode(choose_split(self._texts, split), self._vocabulary)

    def is_slice_of_train(self, split: str) -> bool:
        return split == "holdout"

    def summary(self, sizes: Mapping[str, int]) -> Summary:
        return Summary(self.name, "documents of plain text", {}, (), sizes)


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
