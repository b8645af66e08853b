"""Masks as pictures."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.data.dataset import NO_LABEL
from vit_jax.data.image.decoding import ImageLike, decode
from vit_jax.tasks.common.pictures import distinct_colours, label_font
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.weights.description import Description

_OPACITY = 0.55
_LONGEST_NAME = 28
_SAMPLE_SIDE = 384

Colours = Sequence[Sequence[int]]


def palette(description: Description) -> np.ndarray:
    """uint8 [classes, 3]: the data's own colours, or else hues a golden angle apart."""
    return _palette(description.num_classes, Segmenting.of(description).colours)


def _palette(classes: int, own: Colours | None) -> np.ndarray:
    return np.array(own, np.uint8) if own else distinct_colours(classes)


def as_picture(mask: np.ndarray, description: Description) -> Image.Image:
    """Its values are the classes: palette indices, or beyond 256 classes 16-bit grey."""
    if description.num_classes > 256:
        return Image.fromarray(mask.astype(np.uint16))
    picture = Image.fromarray(mask.astype(np.uint8))
    picture.putpalette(palette(description).tobytes())
    return picture


def overlay(image: ImageLike, mask: np.ndarray, description: Description) -> Image.Image:
    """The tinted image, and to its right the classes that it shows."""
    return _with_legend(_tinted(image, mask, description), np.unique(mask), description)


def comparison(
    image: ImageLike, labels: np.ndarray, predicted: np.ndarray, description: Description
) -> np.ndarray:
    """uint8 [H, W, 3]: the labels, the prediction and a legend, side by side and small."""
    panels = [_tinted(image, mask, description) for mask in (labels, predicted)]
    for panel in panels:
        panel.thumbnail((_SAMPLE_SIDE, _SAMPLE_SIDE))
    shown = np.setdiff1d([labels, predicted], NO_LABEL)
    both = Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))
    return np.asarray(_with_legend(both, shown, description))


def tinted(
    picture: Image.Image, mask: np.ndarray, classes: int, own: Colours | None
) -> Image.Image:
    colours = np.pad(_palette(classes, own), [(0, 1), (0, 0)])  # Black, for `NO_LABEL`.
    return Image.blend(picture, Image.fromarray(colours[mask]), _OPACITY)


def _tinted(image: ImageLike, mask: np.ndarray, description: Description) -> Image.Image:
    picture = decode(image, 3, description.preprocessing.value_range)
    return tinted(picture, mask, description.num_classes, palette(description).tolist())


def _with_legend(
    picture: Image.Image, classes: np.ndarray, description: Description
) -> Image.Image:
    font = label_font(size := max(picture.height // 40, 11))
    names = [" ".join(description.names[index].split())[:_LONGEST_NAME] for index in classes]
    line, colours = size * 3 // 2, palette(description)
    column = 2 * line + round(max(map(font.getlength, names)))
    rows = max(picture.height // line, min(len(names), 12))
    width = picture.width + column * -(-len(names) // rows)
    height = max(picture.height, rows * line)
    page = Image.new("RGB", (width, height), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    for place, (index, name) in enumerate(zip(classes, names, strict=True)):
        x, y = picture.width + place // rows * column + size // 2, place % rows * line + size // 4
        pen.rectangle((x, y, x + size, y + size), tuple(colours[index].tolist()), "black")
        pen.text((x + line, y), name, "black", font)
    return page
