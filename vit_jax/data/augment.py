"""Random views of a training image."""

import dataclasses
import functools
import math

import numpy as np

from vit_jax.data.images import Box, ImageLike, decode_crop
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError, check_count


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """
    Attributes:
      min_crop_area: an Inception crop covers at least this share of the image; 1 turns it off.
      flip: mirror half of the images.
      shift: move by up to so many pixels along each axis, filling with black.
    """

    min_crop_area: float = 1.0
    flip: bool = False
    shift: int = 0

    def __post_init__(self) -> None:
        check_count("augment.shift", self.shift, least=0)
        if self.min_crop_area is None or not 0 < self.min_crop_area <= 1:
            raise UserError(
                f"augment.min_crop_area must be above 0 and at most 1, not {self.min_crop_area}."
            )

    def __call__(
        self, image: ImageLike, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        """Gives uint8 [H, W, C]."""
        if self.min_crop_area < 1:
            draw = functools.partial(inception_crop, min_area=self.min_crop_area, rng=rng)
            crop = decode_crop(image, preprocessing.channels, draw, preprocessing.resolution)
            pixels = preprocessing.resize(*crop)
        else:
            pixels = preprocessing.pixels(image)
        if self.shift:
            pixels = _shift(pixels, self.shift, rng)
        return pixels[:, ::-1] if self.flip and rng.random() < 0.5 else pixels


def inception_crop(width: int, height: int, min_area: float, rng: np.random.Generator) -> Box:
    """A box of random area, with an aspect ratio from 3/4 to 4/3; the whole image if none fits."""
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        w, h = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if w <= width and h <= height:
            left, top = rng.uniform(0, width - w), rng.uniform(0, height - h)
            return (left, top, min(left + w, width), min(top + h, height))
    return (0, 0, width, height)


def _shift(pixels: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    height, width, channels = pixels.shape
    padded = np.zeros((height + 2 * most, width + 2 * most, channels), pixels.dtype)
    padded[most:-most, most:-most] = pixels
    top, left = rng.integers(2 * most + 1, size=2)
    return padded[top : top + height, left : left + width]
