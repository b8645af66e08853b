"""Runs a model of small tiles over a photo of any size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax.data.restoration.damage import as_bytes

Compute = Callable[[np.ndarray], np.ndarray]  # uint8 [N, h, w, C] -> floats from 0 to 255.


def in_tiles(pixels: np.ndarray, tile: Any, scale: int, compute: Compute) -> np.ndarray:
    """uint8 [H, W, C] -> [scale * H, scale * W, C]. Only one row of tiles is ever held as floats.

    Tiles overlap by a third, and fade into each other, so that no seam shows.
    """
    tile, sides = np.array(tile), np.array(pixels.shape[:2])
    step = tile - (overlap := tile // 3)
    counts = -(-(sides + overlap) // step)
    after = counts * step - sides
    padded = np.pad(pixels, [*zip(overlap, after, strict=True), (0, 0)], "symmetric")
    down, across = map(_fading, scale * tile, scale * overlap)
    weights, (rows, columns), (top, left) = (
        np.outer(down, across)[..., None],
        scale * step,
        scale * overlap,
    )
    out = np.empty((*(scale * sides), pixels.shape[2]), np.uint8)
    strip = np.zeros((scale * tile[0], scale * padded.shape[1], pixels.shape[2]), np.float32)
    for row in range(counts[0]):
        band = padded[row * step[0] :][: tile[0]]
        found = compute(np.stack([band[:, n * step[1] :][:, : tile[1]] for n in range(counts[1])]))
        for n, each in enumerate(found):
            strip[:, n * columns :][:, : each.shape[1]] += weights * each
        start = row * rows - top
        done = strip[max(-start, 0) : min(rows, len(out) - start), left : left + out.shape[1]]
        out[max(start, 0) :][: len(done)] = as_bytes(done)
        strip = np.pad(strip[rows:], [(0, rows), (0, 0), (0, 0)])
    return out


def _fading(length: int, overlap: int) -> np.ndarray:
    """Those of two neighbours sum to 1."""
    rising = np.sin(np.pi / 2 * (np.arange(overlap) + 0.5) / max(overlap, 1)) ** 2
    return np.float32(np.concatenate([rising, np.ones(length - 2 * overlap), rising[::-1]]))
