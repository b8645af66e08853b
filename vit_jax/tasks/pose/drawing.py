"""Poses as pictures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.tasks.common.pictures import distinct_colours, in_a_grid, label_font

_SIDE, _HAND = 320, 21
_VIEWS = {"from the camera": [0, 1], "from the right": [2, 1]}


def on_photo(photo: Image.Image, pixels: Any) -> Image.Image:
    scale = _SIDE / max(photo.size)
    photo = photo.convert("RGB").resize([max(round(x * scale), 1) for x in photo.size])
    _skeleton(ImageDraw.Draw(photo), scale * np.array(pixels))
    return photo


def in_space(pose: Mapping[str, Any], photo: Image.Image | None = None) -> Image.Image:
    """Two views of a prediction, after the photo if there is one."""
    joints = np.array(pose["joints"])
    others = np.array([*pose.get("vertices", ()), *pose.get("corners", ())]).reshape(-1, 3)
    every, panels = np.concatenate([joints, others]), []
    centre, scale = (
        (every.min(0) + every.max(0)) / 2,
        0.8 * _SIDE / max(np.ptp(every, axis=0).max(), 1e-9),
    )
    if photo:
        panels.append(Image.new("RGB", (_SIDE, _SIDE), "white"))
        panels[0].paste(on_photo(photo, pose["pixels"]))
    for name, axes in _VIEWS.items():
        panels.append(Image.new("RGB", (_SIDE, _SIDE), "white"))
        pen = ImageDraw.Draw(panels[-1])
        places = ((every - centre) * scale)[:, axes] + _SIDE / 2
        for place in places[len(joints) :].tolist():
            pen.circle(place, 3 if "corners" in pose else 1, "grey")
        _skeleton(pen, places[: len(joints)])
        pen.text((6, 4), name, "black", label_font(12))
    return in_a_grid(panels, side=_SIDE)


def _skeleton(pen: ImageDraw.ImageDraw, places: np.ndarray) -> None:
    """21 joints are taken for a wrist, and four for each finger. Others get no bones."""
    colours = [*map(tuple, distinct_colours(5).tolist())]
    for n, place in enumerate(places.tolist()):
        colour = colours[(n - 1) // 4 % 5 * (len(places) == _HAND)]
        if n and len(places) == _HAND:
            pen.line([*places[0 if n % 4 == 1 else n - 1].tolist(), *place], colour, 3)
        pen.circle(place, 3, colour)
