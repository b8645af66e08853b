"""The one image decoder, for training, evaluation and prediction."""

import contextlib
import dataclasses
import io
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image

from vit_jax.core.errors import UserError, reason
from vit_jax.data.image import depth
from vit_jax.data.image.depth import Range
from vit_jax.io import cloud, limits
from vit_jax.io.files import PathLike, read_part

# By content, whatever the name says. Among Pillow's others is PostScript, which is a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_KEY_SCALES = {"L;2": 85, "L;4": 17}  # What Pillow multiplies 2-bit and 4-bit greys by.
_TOO_LARGE = f"it has over {limits.IMAGE_PIXELS:,} pixels"

Image.init()
if "HEIF" not in Image.OPEN:
    pi_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit would refuse a phone's largest photos.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS)


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An image file's content, and what to call it in a message."""

    data: bytes = dataclasses.field(repr=False)
    name: str


class _Unfit(UserError):
    """An intact image whose values do not suit the model."""


ImageLike = PathLike | Encoded | Image.Image | np.ndarray
Box = tuple[float, float, float, float]  # Left, top, right, bottom.


def decode(image: ImageLike, channels: int = 3, value_range: Range | None = None) -> Image.Image:
    """A file, a Pillow image or a uint8 array [H, W] or [H, W, C] -> upright RGB or grey.

    `value_range` is for an image of over 8 bits.
    """
    with opened(image) as stored:
        return _as_shown(stored, channels, value_range)


def decode_layers(
    image: ImageLike, value_range: Range | None = None
) -> tuple[Image.Image, Image.Image | None, bytes | None]:
    """To write it again: its upright RGB or grey, and any opacity and ICC profile."""
    with opened(image) as stored:
        channels = 1 if Image.getmodebase(stored.mode) == "L" and stored.mode != "P" else 3
        profile = stored.info.get("icc_profile") if stored.mode not in ("CMYK", "LAB") else None
        if not stored.has_transparency_data or depth.deep_values(stored) is not None:
            return _as_shown(stored, channels, value_range), None, profile
        layers = turned_upright(stored).convert("RGBA")
        layers.info = {}
        return layers.convert("L" if channels == 1 else "RGB"), layers.getchannel("A"), profile


def decode_crop(
    image: ImageLike,
    channels: int,
    choose: Callable[[int, int], Box],
    size: tuple[int, int],
    value_range: Range | None = None,
) -> tuple[Image.Image, Box]:
    """The picture and a box in it, which `choose` draws from the upright width and height.

    A JPEG file is decoded at a half, a quarter or an eighth of its size if the box then still has
    twice the rows and columns of `size`. That is lossy, so it is for training only.
    """
    with opened(image) as stored:
        if stored is image or stored.format not in ("JPEG", "MPO"):
            picture = _as_shown(stored, channels, value_range)
            return picture, choose(*picture.size)
        size_stored, (width, height, orientation) = stored.size, upright(stored)
        left, top, right, bottom = choose(width, height)
        spare = min((bottom - top) / size[0], (right - left) / size[1]) / 2
        least = math.ceil(size_stored[0] / spare), math.ceil(size_stored[1] / spare)
        reduced = stored.draft(None, least)
        scale = reduced[1][2] / size_stored[0] if reduced else 1
        picture = _as_shown(stored, channels, value_range)
    # The last row and column are only partly real, and turning may have made them the first.
    x = picture.width - width * scale if orientation in (2, 3, 6, 7) else 0
    y = picture.height - height * scale if orientation in (3, 4, 7, 8) else 0
    right, bottom = min(x + right * scale, picture.width), min(y + bottom * scale, picture.height)
    return picture, (x + left * scale, y + top * scale, right, bottom)


def range_of(images: Iterable[ImageLike]) -> Range | None:
    """The value range for a data set, from a sample of its images. None if they have 8 bits."""

    def pictures() -> Iterator[np.ndarray]:
        for image in images:
            with contextlib.suppress(UserError), opened(image) as stored:
                if (values := depth.deep_values(stored)) is not None:
                    yield values

    return depth.fitted_range(pictures())


def upright_size(image: ImageLike) -> tuple[int, int]:
    """The width and the height that `decode` gives."""
    with opened(image) as stored:
        return upright(stored)[:2]


def turned_upright(stored: Image.Image) -> Image.Image:
    stored.load()  # Which turns a TIFF, and drops its tag.
    turn = TURNS.get(_orientation(stored))
    return stored if turn is None else stored.transpose(turn)


def upright(stored: Image.Image) -> tuple[int, int, int]:
    """Its width and height as `decode` gives them, and the EXIF orientation that turns it so."""
    orientation = 1 if stored.format == "TIFF" else _orientation(stored)
    width, height = stored.size[::-1] if orientation > 4 else stored.size
    return width, height, orientation


def _orientation(stored: Image.Image) -> int:
    try:
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # A viewer shows a photo with broken tags too.
        return 1
    return orientation if isinstance(orientation, int) and orientation in TURNS else 1


@contextlib.contextmanager
def opened(image: ImageLike) -> Iterator[Image.Image]:
    """As it is stored. A fault in reading it becomes an error that names it."""
    if isinstance(image, str | os.PathLike) and cloud.is_remote(image):
        image = Encoded(read_part(os.fspath(image)), os.fspath(image))
    if not isinstance(image, str | os.PathLike | Encoded):
        yield image if isinstance(image, Image.Image) else as_picture(np.asarray(image))
        return
    file = io.BytesIO(image.data) if isinstance(image, Encoded) else image
    name = image.name if isinstance(image, Encoded) else image
    try:
        with Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN]) as stored:
            if stored.width * stored.height > limits.IMAGE_PIXELS:
                raise ValueError(_TOO_LARGE)
            _mend_colour_key(stored)
            yield stored
    except _Unfit as error:
        raise UserError(f"Cannot use the image {name}: {error.__cause__}.") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A damaged file makes Pillow raise errors of every kind.
        raise UserError(f"Cannot read the image {name}: {_cause(error, file)}.") from error


def _mend_colour_key(stored: Image.Image) -> None:
    """Pillow scales a PNG's pixels as it loads them, but not the colour that is transparent."""
    key, tiles = stored.info.get("transparency"), getattr(stored, "tile", None)
    if stored.format != "PNG" or key is None or not tiles:
        return
    if (mode := tiles[0][3]) in _KEY_SCALES and key * _KEY_SCALES[mode] < 256:
        stored.info["transparency"] = key * _KEY_SCALES[mode]


def as_picture(array: np.ndarray) -> Image.Image:
    """Of uint8 [H, W] or [H, W, C]."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_image_shape = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
    if array.dtype != np.uint8 or not has_image_shape or not array.size:
        raise UserError(
            f"An image array must be uint8 [H, W] or [H, W, C], not {array.dtype} {array.shape}."
        )
    return Image.fromarray(array)


def _as_shown(image: Image.Image, channels: int, value_range: Range | None) -> Image.Image:
    """From any of Pillow's modes to the upright 8-bit RGB or grey that a viewer shows."""
    if (values := depth.deep_values(image)) is not None:
        try:
            pixels = depth.in_eight_bits(values, value_range)
        except ValueError as error:
            raise _Unfit(f"Cannot use the image: {error}.") from error
        if (key := image.info.get("transparency")) is not None:
            pixels[np.atleast_3d(values == key).all(-1)] = 255
        # Pillow has turned a TIFF of one band already.
        turn = TURNS.get(_orientation(image))
        image = Image.fromarray(pixels) if turn is None else Image.fromarray(pixels).transpose(turn)
    image = turned_upright(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _by_profile(image)
    elif image.mode == "LAB":
        image = image.convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = image.convert("L" if channels == 1 else "RGB")
    picture.info = {}  # Or decoding it again would turn it again.
    return picture


def _by_profile(image: Image.Image) -> Image.Image:
    """CMYK to RGB by its ICC profile. Pillow's plain formula is far from the colours of inks."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError, OSError):  # A viewer ignores a broken one too.
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image


def _cause(error: Exception, file: Any) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if not isinstance(error, Image.UnidentifiedImageError):
        return reason(error).rstrip(".")
    start = file.getvalue()[:12] if isinstance(file, io.BytesIO) else read_part(str(file), 0, 12)
    if not start:
        return "it is empty"
    return "it is damaged, or no JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF, TIFF or PPM"
