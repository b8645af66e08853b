"""The cells of several feature maps, in one row: level after level, and row after row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Grid:
    """`shapes` has the rows and columns of each level. Its P cells are constants of a program."""

    shapes: tuple[tuple[int, int], ...]
    strides: tuple[int, ...]

    @classmethod
    def over(cls, canvas: Sequence[int], strides: Sequence[int]) -> Self:
        return cls(tuple((-(-canvas[0] // x), -(-canvas[1] // x)) for x in strides), tuple(strides))

    @property
    def counts(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.counts[:-1]])

    @property
    def levels(self) -> np.ndarray:
        """[P]: the level of each cell."""
        return np.repeat(np.arange(len(self.shapes)), self.counts)

    @property
    def steps(self) -> Any:
        """[P, 1]: its stride."""
        return np.float32(self.strides)[self.levels, None]

    @property
    def cells(self) -> Any:
        """[P, 2]: its column and its row."""
        each = [np.indices(shape, np.float32)[::-1].reshape(2, -1).T for shape in self.shapes]
        return np.concatenate(each)

    @property
    def points(self) -> Any:
        """[P, 2]: its centre in pixels."""
        return (self.cells + 0.5) * self.steps

    def anchors(self, scale: float, ratios: Sequence[float] = (1,)) -> Any:
        """[P * ratios, 4]: boxes around each centre, as large as a square of `scale` strides."""
        roots = np.sqrt(np.float32(ratios))[:, None]
        half = scale / 2 * self.steps[:, None] * np.concatenate([1 / roots, roots], -1)
        points = self.points[:, None]
        return np.concatenate([points - half, points + half], -1).reshape(-1, 4)

    def inside(self, size: Array) -> Array:
        """[P]: whether it starts within an image of that height and width, and not in padding."""
        return (self.cells * self.steps < size[::-1]).all(-1)


def in_a_row(maps: Sequence[Array]) -> Array:
    """[N, h, w, C] each -> [N, P, C]."""
    return jnp.concatenate([x.reshape(x.shape[0], -1, x.shape[-1]) for x in maps], 1)
