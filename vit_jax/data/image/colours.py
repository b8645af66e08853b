"""From any of Pillow's modes to the 8-bit RGB or grey that a viewer shows."""

import contextlib
import io

from PIL import Image

_LEVELS = {"L;2": 85, "L;4": 17}  # Pillow scales these to 8 bits.


def mend_colour_key(stored: Image.Image) -> None:
    """Pillow scales a PNG's pixels, but not the one colour that it calls transparent.

    Call it before the pixels are loaded.
    """
    key, tiles = stored.info.get("transparency"), getattr(stored, "tile", None)
    if stored.format != "PNG" or key is None or not tiles:
        return
    if (depth := tiles[0][3]) in _LEVELS and key * _LEVELS[depth] < 256:
        stored.info["transparency"] = key * _LEVELS[depth]


def as_shown(image: Image.Image, channels: int) -> Image.Image:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _by_profile(image)
    elif image.mode == "LAB":
        image = image.convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _by_profile(image: Image.Image) -> Image.Image:
    """Printing inks are far from the opposites of red, green and blue."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError, OSError):  # A viewer ignores a broken one too.
        inks, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        shown = ImageCms.profileToProfile(
            image, ImageCms.ImageCmsProfile(inks), screen, outputMode="RGB"
        )
        return shown or image
    return image
