"""What a model was trained on, in a few bytes an example. It travels with the weights."""

import base64
import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_BYTES = 5  # Kept of each identity. With N kept, a new example matches by chance N in 2**40 times.
MOST_EXAMPLES = 10**7  # Beyond so many only the holdout is kept, or checkpoints would grow slow.

Span = tuple[int, int]  # The records from a start to a stop.


def _nothing() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """
    Attributes:
      trained: the shortened identities of the examples that it was trained on, sorted.
      held: those of the examples that were held out from it, which later runs hold out too.
      spans: of the prepared data sets that it was trained on, by their name and split.
      is_partial: it may have been trained on more.
    """

    trained: np.ndarray = dataclasses.field(default_factory=_nothing)
    held: np.ndarray = dataclasses.field(default_factory=_nothing)
    spans: Mapping[str, Sequence[Span]] = dataclasses.field(default_factory=dict)
    is_partial: bool = False

    @classmethod
    def of(cls, identities: np.ndarray) -> "Memory":
        return cls(np.unique(_shortened(identities)))

    def __or__(self, other: "Memory") -> "Memory":
        spans = {
            name: merged([*self.spans.get(name, ()), *other.spans.get(name, ())])
            for name in sorted({*self.spans, *other.spans})
        }
        trained = np.union1d(self.trained, other.trained)
        held = np.setdiff1d(np.union1d(self.held, other.held), trained, assume_unique=True)
        return Memory(trained, held, spans, self.is_partial or other.is_partial)

    def as_held(self) -> "Memory":
        return Memory(held=self.trained)

    def holdout_only(self) -> "Memory":
        return Memory(held=self.held, spans=self.spans, is_partial=True)

    def has_trained(self, identities: np.ndarray) -> np.ndarray:
        """A mask. If the memory is partial and most of its holdout is here, all others count."""
        if self.is_partial and 2 * (held := self.has_held(identities)).sum() > len(self.held):
            return ~held
        return _contains(self.trained, _shortened(identities))

    def has_held(self, identities: np.ndarray) -> np.ndarray:
        return _contains(self.held, _shortened(identities))

    @functools.cached_property
    def as_json(self) -> dict[str, Any]:
        kept = self.holdout_only() if len(self.trained) > MOST_EXAMPLES else self
        spans = {name: [list(span) for span in each] for name, each in self.spans.items()}
        packed = dict(trained=_packed(kept.trained), held=_packed(kept.held))
        return dict(packed, spans=spans, is_partial=kept.is_partial)

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> "Memory | None":
        """None for weights that do not say what they were trained on."""
        if data is None:
            return None
        spans = {name: [(int(a), int(b)) for a, b in each] for name, each in data["spans"].items()}
        return cls(_unpacked(data["trained"]), _unpacked(data["held"]), spans, data["is_partial"])


def merged(spans: Sequence[Span]) -> list[Span]:
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def _shortened(identities: np.ndarray) -> np.ndarray:
    return identities >> np.uint64(64 - 8 * _BYTES)


def _contains(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values


def _packed(ordered: np.ndarray) -> str:
    """The gaps between neighbours, byte by byte, since their high bytes are mostly zero."""
    gaps = np.diff(ordered, prepend=np.uint64(0)).astype("<u8")
    planes = gaps.view(np.uint8).reshape(-1, 8).T[:_BYTES]
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _BYTES * MOST_EXAMPLES)
    except zlib.error as error:
        raise ValueError("its list of training examples is damaged") from error
    planes = np.zeros((len(data) // _BYTES, 8), np.uint8)
    planes[:, :_BYTES] = np.frombuffer(data, np.uint8).reshape(_BYTES, len(planes)).T
    return np.cumsum(planes.view("<u8")[:, 0], dtype=np.uint64)
