"""The one image decoder, for training, evaluation and prediction."""

import contextlib
import dataclasses
import io
import math
import os
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vit_jax import cloud
from vit_jax.errors import UserError
from vit_jax.files import PathLike, read_part


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An image file's content, and what to call it in a message."""

    data: bytes = dataclasses.field(repr=False)
    name: str


ImageLike = PathLike | Encoded | Image.Image | np.ndarray
Box = tuple[float, float, float, float]  # Left, top, right, bottom.


def decode(image: ImageLike, channels: int = 3) -> Image.Image:
    """A file, a Pillow image or a uint8 array [H, W] or [H, W, C] -> upright RGB or grey."""
    with opened(image) as stored:
        return _as_shown(stored, channels)


def decode_crop(
    image: ImageLike, channels: int, choose: Callable[[int, int], Box], size: tuple[int, int]
) -> tuple[Image.Image, Box]:
    """The picture and a box in it, which `choose` draws from the upright width and height.

    A JPEG file is decoded at a half, a quarter or an eighth of its size if the box then still has
    twice the rows and columns of `size`. That is lossy, so it is for training only.
    """
    with opened(image) as stored:
        if stored is image or stored.format not in ("JPEG", "MPO"):
            picture = _as_shown(stored, channels)
            return picture, choose(*picture.size)
        size_stored, (width, height, orientation) = stored.size, _upright(stored)
        left, top, right, bottom = choose(width, height)
        spare = min((bottom - top) / size[0], (right - left) / size[1]) / 2
        least = math.ceil(size_stored[0] / spare), math.ceil(size_stored[1] / spare)
        reduced = stored.draft(None, least)
        scale = reduced[1][2] / size_stored[0] if reduced else 1
        picture = _as_shown(stored, channels)
    # The last row and column are only partly real, and turning may have made them the first.
    x = picture.width - width * scale if orientation in (2, 3, 6, 7) else 0
    y = picture.height - height * scale if orientation in (3, 4, 7, 8) else 0
    right, bottom = min(x + right * scale, picture.width), min(y + bottom * scale, picture.height)
    return picture, (x + left * scale, y + top * scale, right, bottom)


def upright_size(image: ImageLike) -> tuple[int, int]:
    """The width and the height that `decode` gives."""
    with opened(image) as stored:
        return _upright(stored)[:2]


def _upright(stored: Image.Image) -> tuple[int, int, int | None]:
    orientation = stored.getexif().get(ExifTags.Base.Orientation)
    width, height = stored.size[::-1] if orientation in (5, 6, 7, 8) else stored.size
    return width, height, orientation


@contextlib.contextmanager
def opened(image: ImageLike) -> Iterator[Image.Image]:
    """As it is stored. A fault in reading it becomes an error that names it."""
    if isinstance(image, str | os.PathLike) and cloud.is_remote(image):
        image = Encoded(read_part(os.fspath(image)), os.fspath(image))
    if not isinstance(image, str | os.PathLike | Encoded):
        yield image if isinstance(image, Image.Image) else _from_array(np.asarray(image))
        return
    try:
        with Image.open(io.BytesIO(image.data) if isinstance(image, Encoded) else image) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = image.name if isinstance(image, Encoded) else image
        raise UserError(f"Cannot read the image {name}: {error}") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise UserError(
            f"An image array must be uint8 [H, W] or [H, W, C], not {array.dtype} {array.shape}."
        )
    return Image.fromarray(array)


def _as_shown(image: Image.Image, channels: int) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")
