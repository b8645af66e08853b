"""Finds the part of a reference photo that shows what a small tile does."""

from typing import Any

import numpy as np

from vit_jax.data.restoration import tiles
from vit_jax.data.restoration.damage import bicubic


class Reference:
    """Of uint8 [H, W, C]. A window exceeds a tile by `margin` small pixels on each side."""

    def __init__(self, pixels: np.ndarray, tile: Any, scale: int, margin: int) -> None:
        from scipy import fft

        self._scale, self._margin, self._window = scale, margin, np.add(tile, 2 * margin)
        self._pixels = tiles.at_least(pixels, scale * self._window)
        self._size = size = tuple(side // scale for side in self._pixels.shape[:2])
        whole = self._pixels[: scale * size[0], : scale * size[1]]
        small = bicubic(whole, size).mean(-1)
        self._spectrum = fft.rfft2(small)
        ones = np.ones(tile)
        sums, squares = (
            self._products(self._spectrum, ones),
            self._products(fft.rfft2(small**2), ones),
        )
        self._spread = np.sqrt(np.maximum(squares - sums**2 / ones.size, 0) + ones.size)

    def window(self, tile: np.ndarray) -> np.ndarray:
        """About the place whose normalised cross-correlation with the tile is highest."""
        grey = tile.mean(-1)
        scores = self._products(self._spectrum, grey - grey.mean()) / self._spread
        best = np.array(np.unravel_index(scores.argmax(), scores.shape))
        corner = (best - self._margin).clip(0, self._size - self._window)
        return tiles.cut(self._pixels, self._scale * corner, self._scale * self._window)

    def _products(self, spectrum: np.ndarray, pattern: np.ndarray) -> np.ndarray:
        from scipy import fft

        every = fft.irfft2(spectrum * fft.rfft2(pattern, self._size).conj(), self._size)
        return tiles.cut(every, (0, 0), np.subtract(self._size, pattern.shape) + 1)
