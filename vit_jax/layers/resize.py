"""Resizes grids of embeddings, and feature maps, the way that each family's own code does.

`jax.image.resize` has neither aligned corners nor PyTorch's bicubic, and antialiases as it shrinks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import check_choice

RESIZE_METHODS = ("bilinear", "bicubic", "antialiased", "nearest")


def resize_grid(grid: Any, size: tuple[int, ...], method: str) -> Any:
    """[..., D] -> [*size, D], for a NumPy or a JAX array with an axis for each of `size`.

    "bilinear" aligns the corners, as Google's ViT code does. "bicubic" is PyTorch's: half-pixel
    centres, a = -0.75, edges repeated. "antialiased" is its bicubic with `antialias=True`, as timm
    has it. "nearest" is PyTorch's too, which TimeSformer uses.
    """
    check_choice("position_resize", method, RESIZE_METHODS)
    if tuple(grid.shape[:-1]) == tuple(size):
        return grid
    linear = partial(linear_taps, align_corners=True)
    every = linear, _bicubic_taps, _antialiased_taps, _nearest_taps
    taps: Any = every[RESIZE_METHODS.index(method)]
    # Weighted gathers, since a matrix product would round to bfloat16 on a TPU.
    for length in size:
        indices, weights = taps(grid.shape[0], length)
        rows = grid[indices.astype(int).clip(0, grid.shape[0] - 1)]
        mixed = (rows * weights.astype(np.float32).reshape(length, -1, *[1] * len(size))).sum(1)
        grid = mixed.transpose(*range(1, len(size)), 0, len(size))
    return grid


def resize_maps(maps: Array, size: tuple[int, ...], *, align_corners: bool = False) -> Array:
    """[N, h, w, C] -> [N, *size, C], as PyTorch's bilinear `interpolate`."""
    return _resample(maps, size, partial(linear_taps, align_corners=align_corners))


def bicubic_maps(maps: Array, size: tuple[int, ...]) -> Array:
    """[N, h, w, C] -> [N, *size, C], as Pillow's bicubic `resize`."""
    return _resample(maps, size, _antialiased_taps)


def _resample(maps: Array, size: tuple[int, ...], taps: Callable[[int, int], Any]) -> Array:
    def matrix(old: int, new: int) -> np.ndarray:
        indices, weights = taps(old, new)
        return (np.eye(old)[indices.astype(int).clip(0, old - 1)] * weights[..., None]).sum(1)

    if maps.shape[1:3] == tuple(size):
        return maps
    return _mix_sides(maps, *map(matrix, maps.shape[1:3], size))


def to_space(maps: Array, factor: int) -> Array:
    """The pixel shuffle: [N, h, w, factor^2 * C] -> [N, factor * h, factor * w, C]."""
    return einops.rearrange(maps, "n h w (y x c) -> n (h y) (w x) c", y=factor, x=factor)


def to_depth(maps: Array, factor: int) -> Array:
    """Undoes `to_space`."""
    return einops.rearrange(maps, "n (h y) (w x) c -> n h w (y x c)", y=factor, x=factor)


def pool_maps(maps: Array, cells: int) -> Array:
    """[N, h, w, C] -> [N, cells, cells, C], as PyTorch's adaptive average, whose cells overlap."""

    def matrix(side: int) -> np.ndarray:
        cell, place = np.ogrid[:cells, :side]
        inside = (cell * side // cells <= place) & (place * cells < (cell + 1) * side)
        return inside / inside.sum(1, keepdims=True)

    return _mix_sides(maps, *map(matrix, maps.shape[1:3]))


def _mix_sides(maps: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """Matrix products, since the gradient of a gather is a slow scatter."""
    precision = "highest" if maps.dtype == jnp.float32 else None
    for pattern, matrix in (("xw,nhwc->nhxc", columns), ("yh,nhxc->nyxc", rows)):
        maps = jnp.einsum(pattern, matrix.astype(maps.dtype), maps, precision=precision)
    return maps


def linear_taps(old: int, new: int, align_corners: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """For each new place, the indices of two old ones and their weights: [new, 2] each."""
    centres = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    places = (np.linspace(0, old - 1, new) if align_corners else centres)[:, None]
    indices = np.floor(places).astype(int) + np.arange(2)
    return indices.clip(max=old - 1), (1 - np.abs(places - indices)).astype(np.float32)


def _nearest_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(new)[:, None] * old // new, np.ones((new, 1))


def _bicubic_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    indices = np.floor(centres) + np.arange(-1, 3)
    return indices, _cubic(np.abs(centres - indices), -0.75)


def _antialiased_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The filter widens as the grid shrinks, and what falls beyond an edge is left out."""
    centres, stretch = (np.arange(new)[:, None] + 0.5) * old / new - 0.5, max(old / new, 1)
    reach = math.ceil(2 * stretch)
    indices = np.floor(centres) + np.arange(1 - reach, 1 + reach)
    weights = _cubic(np.abs(centres - indices) / stretch, -0.5) * (indices >= 0) * (indices < old)
    return indices, weights / weights.sum(1, keepdims=True)


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    near = (a + 2) * d**3 - (a + 3) * d**2 + 1
    far = a * (d**3 - 5 * d**2 + 8 * d - 4)
    return np.where(d <= 1, near, far * (d < 2))
