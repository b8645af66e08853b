"""Reads a mask's values as they are stored: nothing is converted, blended or interpolated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.image.decoding import opened, turned_upright, upright_size
from vit_jax.data.sources.class_lists import Colour

_MODES = ("1", "L", "P", "I", "I;16", "I;16B", "I;16L", "LA", "PA", "RGB", "RGBA")
_VOID = 255  # Pascal VOC's index for outlines, whose colour no list of classes has.
_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)
GREY = 0x010101  # Times a level, it gives that grey as a number.


class Mask(NamedTuple):
    """
    Attributes:
      values: int32 [H, W].
      present: the distinct ones.
      shades: the colour of each of those as a number, if they are indices into a palette.
    """

    values: np.ndarray
    present: np.ndarray
    shades: np.ndarray | None = None


def read_mask(file: str, colours: Sequence[Colour] | None, image: str | None = None) -> Mask:
    """Its values are each colour's place among `colours`, or else grey levels or palette indices.

    It must be of the size of its `image`.
    """
    with opened(file) as stored:
        kind, picture = stored.format, turned_upright(stored)
        pixels, palette = np.asarray(picture), picture.getpalette()
    if kind in ("JPEG", "MPO") or picture.mode not in _MODES:
        raise UserError(
            f"The mask {file} is a {kind} of the mode {picture.mode}, which does not keep labels "
            "exact. Save it from its source as a grey or palette PNG."
        )
    if image and (size := upright_size(image)) != picture.size:
        raise UserError(
            f"The mask {file} is {picture.height}x{picture.width} (height x width), but its "
            f"image {image} is {size[1]}x{size[0]} when upright."
        )
    if picture.mode.startswith("RGB"):
        return _from_colours(pixels[..., :3], colours, file)
    values = np.atleast_3d(pixels)[..., 0].astype(np.int32)
    present = _distinct(values)
    if palette:
        shades = np.resize(np.array(palette), (256, 3))[present] @ _WEIGHTS
        # A palette that is a ramp of greys, or has one colour twice, is only a placeholder.
        if len(set(shades)) == len(shades) and (shades != present * GREY).any():
            if not colours:
                return Mask(values, present, shades)
            is_void = (present == _VOID) & ~np.isin(shades, np.array(colours) @ _WEIGHTS)
            places = np.full(len(present), _VOID, np.int32)
            places[~is_void] = _look_up(shades[~is_void], colours, file)
            return Mask(places[np.searchsorted(present, values)], np.unique(places))
    levels = present * (255 if picture.mode == "1" else 1)
    if colours and all(len(set(x)) == 1 for x in colours) and {*levels} <= {x[0] for x in colours}:
        places = _look_up(levels * GREY, colours, file)
        return Mask(places[np.searchsorted(present, values)], np.unique(places))
    return Mask(values, present)


def _from_colours(pixels: np.ndarray, colours: Sequence[Colour] | None, file: str) -> Mask:
    if colours:
        values = _look_up(pixels @ _WEIGHTS, colours, file)
    elif (pixels != pixels[..., :1]).any():
        raise UserError(
            f"The mask {file} is in colour, and no table tells which class a colour is. Give each "
            "line of classes.txt its colour, as in `road 128 64 128`."
        )
    else:
        values = pixels[..., 0].astype(np.int32)
    return Mask(values, _distinct(values))


def _distinct(values: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    return np.unique(flat[np.flatnonzero(np.diff(flat, prepend=flat[0] - 1))])


def _look_up(shades: np.ndarray, colours: Sequence[Colour], file: str) -> np.ndarray:
    known = np.array(colours) @ _WEIGHTS
    order = np.argsort(known).astype(np.int32)
    values = order[np.searchsorted(known[order], shades).clip(max=len(known) - 1)]
    if (unknown := known[values] != shades).any():
        raise UserError(
            f"The mask {file} has the colour {tuple(int(shades[unknown][0]).to_bytes(3))}, which "
            "classes.txt lacks. If its edges were smoothed, save it again without that."
        )
    return values
