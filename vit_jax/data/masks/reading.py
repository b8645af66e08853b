"""Reads a mask's values as they are stored: nothing is converted, blended or interpolated."""

from collections.abc import Sequence

import numpy as np

from vit_jax.data.class_lists import Colour
from vit_jax.data.images import opened, turned_upright
from vit_jax.errors import UserError


def read_values(file: str, colours: Sequence[Colour] | None) -> np.ndarray:
    """int32 [H, W]: grey levels, palette indices, or each colour's place among `colours`."""
    with opened(file) as stored:
        kind, mask = stored.format, turned_upright(stored)
        values = np.asarray(mask)
    if kind in ("JPEG", "MPO") or mask.mode not in (*_ONE_BAND, "LA", "PA", "RGB", "RGBA"):
        raise UserError(
            f"The mask {file} is a {kind} of the mode {mask.mode}, which does not keep labels "
            "exact. Save it from its source as a grey or palette PNG."
        )
    if not mask.mode.startswith("RGB"):
        return np.atleast_3d(values)[..., 0].astype(np.int32)
    if colours:
        return _look_up(values[..., :3], colours, file)
    if (values[..., :3] != values[..., :1]).any():
        raise UserError(
            f"The mask {file} is in colour, and no table tells which class a colour is. Give each "
            "line of classes.txt its colour, as in `road 128 64 128`."
        )
    return values[..., 0].astype(np.int32)


_ONE_BAND = ("1", "L", "P", "I", "I;16", "I;16B", "I;16L")


def _look_up(pixels: np.ndarray, colours: Sequence[Colour], file: str) -> np.ndarray:
    weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    codes, known = pixels @ weights, np.array(colours) @ weights
    order = np.argsort(known).astype(np.int32)
    values = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
    if (unknown := known[values] != codes).any():
        raise UserError(
            f"The mask {file} has the colour {tuple(pixels[unknown][0].tolist())}, which "
            "classes.txt lacks. If its edges were smoothed, save it again without that."
        )
    return values
