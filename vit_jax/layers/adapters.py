"""Turns each kind of input into a set of tokens that carry their positions. NaN is padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.layers.embeddings import LearnedPositions


class Tokens(NamedTuple):
    """`values` is [N, T, C]. `mask` [N, T] is False for padding; None if there can be none."""

    values: Array
    mask: Array | None


def fourier_features(coordinates: Array, bands: int, resolutions: Sequence[int]) -> Array:
    """[..., d] in [-1, 1] -> [..., d * (1 + 2 * bands)]: those, their sines, their cosines.

    Along each axis the frequencies rise evenly from 1 to half its resolution.
    """
    frequencies = np.linspace(1, np.divide(resolutions, 2), bands, axis=-1, dtype=np.float32)
    turns = coordinates[..., None] * frequencies
    angles = np.pi * turns.reshape(*coordinates.shape[:-1], len(resolutions) * bands)
    return jnp.concatenate([coordinates, jnp.sin(angles), jnp.cos(angles)], -1)


class GridAdapter(nn.Module):
    """[N, *sides, C] -> a token for each patch: its values, then its position.

    Attributes:
      patch: along each side; 0 for all of it. A side that is then one patch long has no position.
      resolution: sets the highest frequency; 0 for each side's count of patches.
      learned_width: if not 0, positions are a learned table of this width, not Fourier features.
      padded: NaN may occur. A patch of nothing else is masked, and a last short patch is filled.
    """

    patch: tuple[int, ...]
    bands: int
    resolution: int = 0
    learned_width: int = 0
    padded: bool = False

    @nn.compact
    def __call__(self, grid: Array) -> Tokens:
        patches = self._patches(grid)
        batch, *sides, channels = patches.shape
        values = patches.reshape(batch, math.prod(sides), channels)
        table = self._positions(tuple(side for side in sides if side > 1) or (1,))
        positions = jnp.broadcast_to(table, (batch, *table.shape))
        if not self.padded:
            return Tokens(jnp.concatenate([values, positions], -1), None)
        absent = jnp.isnan(values)
        values = jnp.where(absent, 0, values)
        return Tokens(jnp.concatenate([values, positions], -1), ~absent.all(-1))

    def _patches(self, grid: Array) -> Array:
        sides, rank = grid.shape[1:-1], len(self.patch)
        patch = [size or side for size, side in zip(self.patch, sides, strict=True)]
        spare = [(0, -side % size) for size, side in zip(patch, sides, strict=True)]
        if any(after for _, after in spare):
            if not self.padded:
                raise UserError(f"Patches of {self.patch} do not divide an input of {sides}.")
            grid = jnp.pad(grid, [(0, 0), *spare, (0, 0)], constant_values=np.nan)
        counts = [side // size for size, side in zip(patch, grid.shape[1:-1], strict=True)]
        split = grid.reshape(grid.shape[0], *np.ravel([counts, patch], "F"), grid.shape[-1])
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        channels = math.prod(patch) * grid.shape[-1]
        return split.transpose(order).reshape(grid.shape[0], *counts, channels)

    def _positions(self, sides: tuple[int, ...]) -> Array:
        if self.learned_width:
            return LearnedPositions(self.learned_width, 0, "bicubic", name="positions")(sides)
        axes = jnp.meshgrid(*(jnp.linspace(-1, 1, side) for side in sides), indexing="ij")
        coordinates = jnp.stack(axes, -1).reshape(-1, len(sides))
        return fourier_features(coordinates, self.bands, [self.resolution or s for s in sides])


def point_tokens(points: Array, bands: int, resolution: int) -> Tokens:
    """Of [N, P, d] in [-1, 1]. A point is nothing but its position."""
    present = ~jnp.isnan(points).any(-1)
    points = jnp.where(present[..., None], points, 0)
    return Tokens(fourier_features(points, bands, [resolution] * points.shape[-1]), present)
