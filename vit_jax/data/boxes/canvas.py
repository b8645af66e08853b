"""The few shapes that images are scaled and padded into, so that few programs are compiled.

A detector's `resolution` has a shorter and a longer side, and turns with the image.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vit_jax.data.image.preprocessing import Preprocessing

Size = tuple[int, int]  # Height and width.

_MULTIPLE = 32
_USUAL_SHAPE = 4 / 3
_FEWEST = 0.1  # Of the training images, to be worth a canvas of their own.


def fitted(size: Sequence[float], resolution: Size, factor: float = 1) -> Size:
    """The size of an image whose shorter side is `factor` of the resolution's, if it then fits."""
    scale = min(factor * min(resolution) / min(size), max(resolution) / max(size))
    return _scaled(size, scale)


def within(size: Size, canvas: Size) -> Size:
    """Shrunk as far as it must be."""
    return _scaled(size, min(canvas[0] / size[0], canvas[1] / size[1], 1))


def canvas_for(size: Size, resolution: Size) -> Size:
    """For an image of `size`, once it is `fitted`: one of five. It depends on no other image."""
    (height, width), short, long = fitted(size, resolution), min(resolution), max(resolution)
    choices = map(_whole, (short, min(_USUAL_SHAPE * short, long), long))
    length = next(each for each in choices if each >= max(height, width))
    return (length, _whole(short)) if height > width else (_whole(short), length)


def training_canvases(sizes: Sequence[Size], resolution: Size) -> dict[Size, np.ndarray]:
    """One for the wide images and one for the tall, each with the places of its images.

    The longest tenth of each is shrunk to fit, and so is a kind of which there are few.
    """
    shapes = np.array([fitted(size, resolution) for size in sizes])
    is_tall = shapes[:, 0] > shapes[:, 1]
    if not _FEWEST <= is_tall.mean() <= 1 - _FEWEST:
        is_tall[:] = is_tall.mean() > 0.5
    found: dict[Size, list[int]] = {}
    for members in filter(len, (np.flatnonzero(~is_tall), np.flatnonzero(is_tall))):
        height, width = np.quantile(shapes[members], 1 - _FEWEST, 0, method="higher").tolist()
        found.setdefault((_whole(height), _whole(width)), []).extend(members)
    return {canvas: np.sort(members) for canvas, members in found.items()}


def padded(picture: Image.Image, canvas: Size, view: Preprocessing) -> dict[str, np.ndarray]:
    """A batch's `input`, uint8 [*canvas, C], and the `size` of the picture in it."""
    pixels = np.atleast_3d(np.asarray(picture))
    return {"input": view.pad(pixels, canvas), "size": np.array(pixels.shape[:2], np.int32)}


def on_canvas(
    picture: Image.Image, view: Preprocessing, canvas: Size | None = None
) -> dict[str, np.ndarray]:
    """As evaluation and prediction see it."""
    size = picture.height, picture.width
    canvas = canvas or canvas_for(size, view.resolution)
    resized = picture.resize(within(fitted(size, view.resolution), canvas)[::-1], view.filter)
    return padded(resized, canvas, view)


def _scaled(size: Sequence[float], scale: float) -> Size:
    return max(int(size[0] * scale + 1e-6), 1), max(int(size[1] * scale + 1e-6), 1)


def _whole(side: float) -> int:
    return math.ceil(side / _MULTIPLE) * _MULTIPLE
