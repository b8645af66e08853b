"""How a file of any kind becomes a model's input. It travels with the weights."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.fields import check_fields
from vit_jax.data.media import Media


@dataclasses.dataclass(frozen=True)
class InputFormat(abc.ABC):
    """A view is what a batch holds of one example: an array, or a dict of them.

    Attributes:
      kind: its name in a checkpoint.
      free_axes: the first axes of a view, whose sizes most models leave open.
    """

    kinds: ClassVar[dict[str, Any]] = {}  # Every subclass, by its `kind`.
    kind: ClassVar[str]
    media: ClassVar[Media]
    free_axes: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            cls.kinds[cls.kind] = cls

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def of(cls, other: Any) -> "InputFormat | None":
        """This kind of input for weights that were trained on `other`, if they can take it."""
        return other if other.kind == cls.kind else None

    def check_batch(self, batch: Any, *, exact: bool) -> None:
        """With `exact`, the free axes must have their sizes too."""
        shapes, free = self.shape, "" if exact else self.free_axes
        if not isinstance(shapes, dict):
            shapes, batch = {"": shapes}, {"": batch}
        elif not (isinstance(batch, Mapping) and batch.keys() == shapes.keys()):
            raise UserError(f"Expected a dict with a batch of each of {' and '.join(shapes)}.")
        for name, shape in shapes.items():
            x, fixed = batch[name], shape[len(free) :]
            if x.shape[1 + len(free) :] != fixed or x.dtype.kind in "iub":
                raise UserError(
                    f"Expected floats [{', '.join(map(str, ['N', *free, *fixed]))}], as from "
                    f"net.preprocess({self.kind})[None], not {x.dtype} {x.shape}."
                )

    @property
    @abc.abstractmethod
    def shape(self) -> Any:
        """Of a view: a tuple, or a dict of them."""

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kind of each array of a view."""
        return (self.kind,)

    def __call__(self, item: Any) -> Any:
        return self.normalize(self.view(item))

    @abc.abstractmethod
    def view(self, item: Any) -> Any:
        """The central view."""

    def every_view(self, item: Any) -> Any:
        """All views, stacked. Evaluation and prediction average their logits."""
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
