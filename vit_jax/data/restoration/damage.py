"""The kinds of damage that a model mends, and how each is done to a good photo."""

import re
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vit_jax.core.errors import UserError
from vit_jax.data.image.decoding import as_picture

_PIXELS_PER_STREAK = 400


class Job(NamedTuple):
    """`noise` is a standard deviation, of pixels from 0 to 255."""

    name: str
    scale: int = 1
    noise: int = 0

    @classmethod
    def named(cls, name: str) -> "Job":
        if not (parts := re.fullmatch(r"x([1-8])|noise([1-9]\d{0,2})|rain", name)):
            raise UserError(f"A job is x1 to x8, rain, or such as noise30, and not {name!r}.")
        return cls(name, int(parts[1] or 1), int(parts[2] or 0))

    def damage(self, good: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Of uint8 [H, W, C], whose sides `scale` divides."""
        if self.noise:
            return as_bytes(good + self.noise * rng.standard_normal(good.shape, np.float32))
        if self.name == "rain":
            return as_bytes(good + (255 - good) * _streaks(good.shape[:2], rng)[..., None])
        if self.scale == 1:
            raise UserError(
                "This model has learned its damage from pairs, so it needs pairs here too."
            )
        return bicubic(good, (good.shape[0] // self.scale, good.shape[1] // self.scale))


def as_bytes(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


def bicubic(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """uint8 [h, w, C] -> [*size, C]."""
    resized = as_picture(pixels).resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(resized))


def _streaks(size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """[H, W] from 0 to 1: thin lines that fall alike."""
    layer, slant, length = Image.new("L", (size[1], size[0])), rng.uniform(-0.5, 0.5), 24
    pen, sides = ImageDraw.Draw(layer), np.array(size[::-1]) + 2 * length
    for _ in range(sides.prod() // _PIXELS_PER_STREAK):
        start = rng.uniform(0, sides) - length
        end = start + rng.uniform(0.4, 1) * length * np.array([slant + rng.normal(0, 0.03), 1])
        pen.line([*start.tolist(), *end.tolist()], int(rng.integers(90, 256)))
    return np.asarray(layer.filter(ImageFilter.GaussianBlur(0.6)), np.float32) / 255
