"""How an image becomes a model's input."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Number, Several, Share, one_of
from vit_jax.data.image.decoding import Box, ImageLike, decode
from vit_jax.data.image.depth import Range, checked_range
from vit_jax.data.input_format import InputFormat
from vit_jax.data.media import IMAGES, Media
from vit_jax.io import limits

Resolution = int | str | tuple[int, int]

_FILTERS = {name: Image.Resampling[name.upper()] for name in ("bilinear", "bicubic", "nearest")}
_ROUNDINGS: dict[str, Callable[[float], int]] = {"timm": round, "transformers": math.floor}


def parse_size(size: Any, field: str = "resolution") -> tuple[int, int]:
    """384, "384", "256x384" or (256, 384) -> (height, width)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)
    if not match:
        raise UserError(f"{field} must look like 384 or 256x384 (height x width), not {size!r}.")
    return int(match[1]), int(match[2] or match[1])


def scaled_size(size: tuple[int, ...], short_side: int, factor: float = 1) -> tuple[int, int]:
    """(height, width) with that shorter side, unless it is 0, and then times `factor`.

    The longer side counts if it is over four times as long, so that a strip does not grow huge.
    """
    factor *= short_side / max(min(size), max(size) / 4) if short_side else 1
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


@dataclasses.dataclass(frozen=True)
class Preprocessing(InputFormat):
    """Call it on a file, a Pillow image or a uint8 array to get float32 [H, W, C].

    Attributes:
      mean: subtracted from pixels in [0, 1]; one value, or one for each channel.
      std: divides them afterwards.
      crop_fraction: 0 resizes the whole image to `resolution`. Otherwise the aspect ratio is kept,
        and this share of the largest central crop is taken: 0.875 is "resize to 256, crop 224".
      value_range: the values that become black and white in an image of over 8 bits.
      crop_rounding: "none" crops exactly. "timm" and "transformers" move a square crop to whole
        pixels of the resized image, as that library does.
    """

    kind: ClassVar[str] = "image"
    media: ClassVar[Media] = IMAGES
    free_axes = "HW"

    resolution: tuple[int, int] = (224, 224)
    channels: int = 3
    mean: Several[Number] = (0.5,)
    std: Several[Annotated[Number, Field(gt=0)]] = (0.5,)
    interpolation: Annotated[str, one_of(_FILTERS)] = "bilinear"
    crop_fraction: Share = 0.0
    value_range: Range | None = None
    crop_rounding: Annotated[str, one_of(("none", *_ROUNDINGS))] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "resolution", parse_size(self.resolution))
        object.__setattr__(self, "value_range", checked_range(self.value_range))
        if math.prod(self.resolution) > limits.INPUT_PIXELS:
            raise UserError(f"The resolution {self.resolution} has more pixels than 4096x4096.")
        if self.channels not in (1, 3):
            raise UserError(f"Images have 1 or 3 channels, not {self.channels!r}.")
        for field, values in dict(mean=self.mean, std=self.std).items():
            if len(values) not in (1, self.channels):
                raise UserError(f"{field} {values} does not fit {self.channels} channel(s).")

    @property
    def shape(self) -> Any:
        return self.image_shape

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return (*self.resolution, self.channels)

    @property
    def filter(self) -> Image.Resampling:
        return _FILTERS[self.interpolation]

    def view(self, item: Any) -> np.ndarray:
        return self.pixels(item)

    def blank(self) -> Any:
        return np.zeros(self.shape, np.uint8)

    def decode(self, image: ImageLike) -> Image.Image:
        return decode(image, self.channels, self.value_range)

    def pixels(self, image: ImageLike) -> np.ndarray:
        """The central crop of one image, as uint8 [H, W, C]."""
        is_uncropped, wanted = self.crop_fraction in (0, 1), (self.image_shape, "u1")
        if is_uncropped and isinstance(image, np.ndarray) and (image.shape, image.dtype) == wanted:
            return image
        picture = self.decode(image)
        return self.resize(picture, self.crop_box(*picture.size))

    def resize(self, picture: Image.Image, box: Box) -> np.ndarray:
        resized = picture.resize(self.resolution[::-1], self.filter, box)
        return np.asarray(resized).reshape(self.image_shape)

    def normalize(self, pixels: Any) -> Any:
        """uint8 [..., C] -> float32, on the host or on a device."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (pixels.astype(np.float32) / 255 - mean) / std

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        """The nearest uint8 pixels."""
        pixels = (values * np.array(self.std) + np.array(self.mean)) * 255
        return pixels.round().clip(0, 255).astype(np.uint8)

    def pad(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """uint8 [h, w, C] -> [*size, C], with the mean colour below and to the right."""
        padded = np.tile(self.mean_colour, (*size, 1))
        padded[: pixels.shape[0], : pixels.shape[1]] = pixels
        return padded

    @property
    def mean_colour(self) -> np.ndarray:
        return self.denormalize(np.zeros(self.channels))

    def crop_box(self, width: int, height: int, place: float = 0.5) -> Box:
        """`place` runs from 0 to 1 along the side that has more to spare."""
        if not self.crop_fraction:
            return (0, 0, width, height)
        if self.crop_rounding in _ROUNDINGS and place == 0.5 and len(set(self.resolution)) == 1:
            return self._rounded_box(width, height)
        is_wide = width * self.resolution[0] >= height * self.resolution[1]
        x, y = (place, 0.5) if is_wide else (0.5, place)
        return self.box(width, height, self.crop_fraction, x, y)

    def box(self, width: int, height: int, share: float, x: float, y: float) -> Box:
        """`share` of the largest undistorted crop. `x` and `y` place it, from 0 to 1."""
        rows, columns = self.resolution
        scale = share * min(height / rows, width / columns)
        across, down = max(width - columns * scale, 0), max(height - rows * scale, 0)
        return (across * x, down * y, width - across * (1 - x), height - down * (1 - y))

    def _rounded_box(self, width: int, height: int) -> Box:
        side, sides = self.resolution[0], np.array([width, height])
        resized = int(side / self.crop_fraction + 1e-6) * sides // sides.min()
        corner = np.array([_ROUNDINGS[self.crop_rounding]((x - side) / 2) for x in resized])
        left, top, right, bottom = np.ravel([corner * sides, (corner + side) * sides] / resized)
        return left, top, right, bottom


def to_pixel_range(values: Any, view: Preprocessing) -> Any:
    """Normalised [..., C] -> floats on the scale of 0 to 255, unrounded. It works under jit."""
    return 255 * (values * np.float32(view.std) + np.float32(view.mean))
