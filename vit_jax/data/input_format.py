"""How a file of any kind becomes a model's input. It travels with the weights."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np

from vit_jax.data.media import Media


@dataclasses.dataclass(frozen=True)
class InputFormat(abc.ABC):
    """A view is what a batch holds of one example: an array, or a dict of them.

    Attributes:
      kind: its name in a checkpoint.
    """

    kind: ClassVar[str]
    media: ClassVar[Media]

    @property
    @abc.abstractmethod
    def shape(self) -> Any:
        """Of a view: a tuple, or a dict of them."""

    @property
    def modalities(self) -> tuple[str, ...]:
        """What a Perceiver calls the arrays of a view."""
        return (self.kind,)

    def __call__(self, item: Any) -> Any:
        return self.normalize(self.view(item))

    @abc.abstractmethod
    def view(self, item: Any) -> Any:
        """The central one."""

    def every_view(self, item: Any) -> Any:
        """Stacked. Evaluation and prediction average their logits."""
        return self.view(item)[None]

    def blank(self) -> Any:
        """A view of zeros."""
        return np.zeros(self.shape, np.float32)

    def normalize(self, views: Any) -> Any:
        """To float32, on the host or on a device."""
        return views


def spread(count: int) -> np.ndarray:
    """The places of so many views, from 0 to 1."""
    return np.linspace(0, 1, count) if count > 1 else np.array([0.5])


def pad_with_nan(rows: np.ndarray, length: int) -> np.ndarray:
    padded = np.full((length, *rows.shape[1:]), np.nan, np.float32)
    padded[: len(rows)] = rows[:length]
    return padded
