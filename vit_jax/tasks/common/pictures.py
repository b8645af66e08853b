"""Small pictures of inputs, for reports and notebooks."""

import colorsys
import contextlib
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFont

from vit_jax.core.errors import UserError
from vit_jax.data.image.decoding import as_picture
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.media import IMAGES
from vit_jax.io.page import Page

SIDE = 160
_MOST_SHOWN = 12


def picture_of(item: Any, input_format: InputFormat) -> Image.Image | None:
    """An image, or a clip's first frame. Other inputs have none."""
    if not isinstance(input_format, Preprocessing):
        return None
    if input_format.media == IMAGES:
        return input_format.decode(item)
    view = input_format.view(item)
    return Image.fromarray((view["video"] if isinstance(view, dict) else view)[0])


def as_jpeg(picture: Image.Image | None, side: int = SIDE) -> bytes | None:
    """With `side` pixels along its longer side."""
    if picture is None:
        return None
    scale = side / max(picture.size)
    picture = picture.resize([max(round(each * scale), 1) for each in picture.size])
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def in_a_grid(pictures: Sequence[Image.Image], columns: int = 4, side: int = 320) -> Image.Image:
    """In rows, each with `side` pixels along its longer side."""
    size = [max(round(x * side / max(pictures[0].size)), 1) for x in pictures[0].size]
    columns = min(columns, len(pictures))
    sheet = Image.new("RGB", (columns * size[0], -(-len(pictures) // columns) * size[1]), "white")
    for n, picture in enumerate(pictures):
        sheet.paste(picture.resize(size), (n % columns * size[0], n // columns * size[1]))
    return sheet


def as_sheet(images: np.ndarray, columns: int = 8) -> np.ndarray:
    """uint8 [N, H, W, C] -> one RGB image for TensorBoard, each in its own size."""
    pictures = [*map(as_picture, images)]
    return np.asarray(in_a_grid(pictures, columns, max(pictures[0].size)))


def distinct_colours(count: int) -> np.ndarray:
    """uint8 [count, 3]: hues a golden angle apart."""
    shades = (0.85, 1.0), (0.95, 0.65), (0.45, 0.95)
    colours = [
        colorsys.hsv_to_rgb((0.58 + 0.382 * n) % 1, *shades[n // 5 % 3]) for n in range(count)
    ]
    return (255 * np.array(colours)).round().astype(np.uint8)


def label_font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own has no Greek or Cyrillic."""
    from matplotlib import get_data_path

    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


class Results(list[Any]):
    """A list that a notebook shows as pictures. `show` gives a result's picture and caption."""

    def __init__(
        self, results: Iterable[Any], show: Callable[[int, Any], tuple[Any, Iterable[Any]]]
    ) -> None:
        super().__init__(results)
        self._show, self._places = show, {id(result): n for n, result in enumerate(self)}

    def _repr_html_(self) -> str | None:
        page = Page("")
        with contextlib.suppress(UserError, KeyError):  # A file has gone, or a result is new.
            for result in self[:_MOST_SHOWN]:
                picture, caption = self._show(self._places[id(result)], result)
                page.picture(as_jpeg(picture, 224), *(line for line in caption if line))
            page.text(*[f"And {len(self) - _MOST_SHOWN:,} more."] * (len(self) > _MOST_SHOWN))
            return page.fragment().replace("<figure>", '<figure style="display: inline-block">')
        return None

    def __reduce__(self) -> Any:
        return list, (list(self),)  # A copy does without the model.
