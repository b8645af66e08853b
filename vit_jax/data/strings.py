"""Millions of texts in two flat arrays, which can lie in a mapped file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from vit_jax.data.cache import Columns

_AT_ONCE = 20_000
_ERRORS = "surrogatepass"  # For file names that are not UTF-8.


class Strings(Sequence[str]):
    """Text i is `data[bounds[i] : bounds[i + 1]]`, in UTF-8. `rows` picks some of them."""

    def __init__(
        self, data: np.ndarray, bounds: np.ndarray, rows: range | np.ndarray | None = None
    ) -> None:
        self._data, self._bounds = data, bounds
        self._rows = range(len(bounds) - 1) if rows is None else rows

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Strings":
        if isinstance(texts, Strings):
            return texts
        pieces = list(cls.pack("", texts))
        return cls(*(np.concatenate([each[name] for each in pieces]) for name in pieces[0]))

    @staticmethod
    def pack(name: str, texts: Iterable[str]) -> Iterator[Columns]:
        """Pieces for `cached`, whose result `unpack` reads."""
        yield {name: np.zeros(0, np.uint8), f"{name}_bounds": np.zeros(1, np.int64)}
        remaining, end = iter(texts), 0
        while chunk := [t.encode(errors=_ERRORS) for t in itertools.islice(remaining, _AT_ONCE)]:
            bounds = end + np.cumsum([len(text) for text in chunk], dtype=np.int64)
            end = int(bounds[-1])
            yield {name: np.frombuffer(b"".join(chunk), np.uint8), f"{name}_bounds": bounds}

    @classmethod
    def unpack(cls, name: str, columns: Columns) -> "Strings":
        return cls(columns[name], columns[f"{name}_bounds"])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        """Takes what an array of one dimension takes. Only a single text is copied."""
        if isinstance(index, slice):
            return Strings(self._data, self._bounds, self._rows[index])
        rows = self._rows
        if isinstance(index, np.ndarray):
            rows = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
            return Strings(self._data, self._bounds, rows[index].astype(np.uint32))
        start, stop = self._bounds[rows[index] : rows[index] + 2]
        return self._data[start:stop].tobytes().decode(errors=_ERRORS)

    def __iter__(self) -> Iterator[str]:
        data = self._data.data
        for first in range(0, len(self), _AT_ONCE):
            rows = np.asarray(self._rows[first : first + _AT_ONCE])
            starts, stops = self._bounds[rows].tolist(), self._bounds[rows + 1].tolist()
            for start, stop in zip(starts, stops, strict=True):
                yield str(data[start:stop], "utf-8", _ERRORS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Strings({len(self)} texts)"
