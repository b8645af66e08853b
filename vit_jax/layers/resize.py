"""Resizes a grid of embeddings the way that each family's own code does.

`jax.image.resize` equals neither method, and it antialiases when it shrinks.
"""

from typing import Any

import numpy as np

from vit_jax.errors import check_choice

RESIZE_METHODS = ("bilinear", "bicubic")


def resize_grid(grid: Any, size: tuple[int, int], method: str) -> Any:
    """[h, w, D] -> [*size, D], for a NumPy or a JAX array.

    "bilinear" aligns the corners, as Google's ViT code does. "bicubic" is PyTorch's: half-pixel
    centres, a = -0.75, edges repeated.
    """
    check_choice("position_resize", method, RESIZE_METHODS)
    if tuple(grid.shape[:2]) == tuple(size):
        return grid
    taps = _bilinear_taps if method == "bilinear" else _bicubic_taps
    # Weighted gathers, since a matrix product would round to bfloat16 on a TPU.
    for length in size:
        indices, weights = taps(grid.shape[0], length)
        rows = grid[indices.astype(int).clip(0, grid.shape[0] - 1)]
        grid = (rows * weights.astype(np.float32)[..., None, None]).sum(1).swapaxes(0, 1)
    return grid


def _bilinear_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    centres = np.linspace(0, old - 1, new)[:, None]
    indices = np.floor(centres) + np.arange(2)
    return indices, 1 - np.abs(centres - indices)


def _bicubic_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    indices = np.floor(centres) + np.arange(-1, 3)
    d, a = np.abs(centres - indices), -0.75
    near = (a + 2) * d**3 - (a + 3) * d**2 + 1
    far = a * (d**3 - 5 * d**2 + 8 * d - 4)
    return indices, np.where(d <= 1, near, far)
