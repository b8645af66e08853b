"""Ways to spoil an image, at five severities. Noise, blur and JPEG have ImageNet-C's levels."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vit_jax.data.image.decoding import Encoded, decode


class Corruption(NamedTuple):
    """`apply` takes uint8 [H, W, C], one of `levels` and a generator."""

    apply: Callable[[np.ndarray, Any, np.random.Generator], np.ndarray]
    levels: tuple[float, ...]


def add_noise(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    return _as_pixels(pixels + 255 * deviation * rng.standard_normal(pixels.shape, np.float32))


def blur(pixels: np.ndarray, deviation: float, _: object) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    blurred = gaussian_filter(np.float32(pixels), (deviation, deviation, 0), mode="nearest")
    return _as_pixels(blurred)


def compress(pixels: np.ndarray, quality: int, _: object) -> np.ndarray:
    channels = pixels.shape[-1]
    picture: Image.Image = decode(pixels, channels)
    picture.save(data := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(decode(Encoded(data.getvalue(), "JPEG"), channels)).reshape(pixels.shape)


def permute(pixels: np.ndarray, side: int, _: object) -> np.ndarray:
    """Within squares of that side, or for 0 the whole image. Every image is permuted alike."""
    height, width, channels = pixels.shape
    rows, columns = np.indices((height, width)).reshape(2, -1) // (side or max(height, width))
    squares = rows * width + columns
    shuffled = np.lexsort((np.random.RandomState(0).permutation(len(squares)), squares))
    permuted = np.empty((len(squares), channels), np.uint8)
    permuted[np.argsort(squares, kind="stable")] = pixels.reshape(-1, channels)[shuffled]
    return permuted.reshape(pixels.shape)


def _as_pixels(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


CORRUPTIONS = {
    "noise": Corruption(add_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "blur": Corruption(blur, (1, 2, 3, 4, 6)),
    "jpeg": Corruption(compress, (25, 18, 15, 10, 7)),
    "permutation": Corruption(permute, (2, 4, 8, 16, 0)),
}
