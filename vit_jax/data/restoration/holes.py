"""The holes in a video: random ones to learn and to score by, and those of a user's masks."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.core.errors import UserError
from vit_jax.data.image.decoding import opened, turned_upright
from vit_jax.data.media import IMAGES
from vit_jax.data.video.decoding import Video, open_video

_CORNERS = 9
_RADII, _SPEEDS = (0.1, 0.25), (0.02, 0.08)  # As shares of the shorter side.
_LOSSY_NOISE = 32  # The darkest grey that counts as a hole, where a lossy format blurs the edges.


def random_holes(frames: Any, size: Any, rng: np.random.Generator, *, moving: bool) -> np.ndarray:
    """bool [T, H, W, 1], for the numbers `frames`: one blob, which bounces off the edges."""
    sides, turn = np.array(size[::-1]), np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
    radius, heading = min(size) * rng.uniform(*_RADII), rng.uniform(0, 2 * np.pi)
    outline = (
        np.stack([np.cos(turn), np.sin(turn)], 1) * radius * rng.uniform(0.6, 1.3, (_CORNERS, 1))
    )
    speed = (
        moving * min(size) * rng.uniform(*_SPEEDS) * np.array([np.cos(heading), np.sin(heading)])
    )
    start, holes = rng.uniform(0.1, 0.9, 2) * sides, []
    for frame in frames:
        centre = sides - abs((start + frame * speed) % (2 * sides) - sides)
        ImageDraw.Draw(hole := Image.new("1", tuple(sides.tolist()))).polygon(
            (centre + outline).ravel().tolist(), 1
        )
        holes.append(np.asarray(hole))
    return np.stack(holes)[..., None]


def frame_count(video: Video) -> int:
    return max(round(video.duration * video.rate), 1)


def frames_at(video: Video, numbers: Any) -> Iterator[Any]:
    """For rising `numbers`, from 0."""
    return video.frames((number + 0.5) / video.rate for number in numbers)


@contextlib.contextmanager
def open_masks(masks: Any, count: int) -> Iterator[Iterator[np.ndarray]]:
    """bool [H, W] for each of `count` frames, from one image for all or from a video of masks."""
    is_file = isinstance(masks, str | os.PathLike) and IMAGES.owns(os.fspath(masks))
    if is_file or isinstance(masks, Image.Image) or getattr(masks, "ndim", 0) == 2:
        yield itertools.repeat(_as_hole(masks), count)
        return
    with open_video([*masks] if getattr(masks, "ndim", 0) == 3 else masks) as video:
        if frame_count(video) != count:
            raise UserError(
                f"There are {frame_count(video):,} masks for {count:,} frames. Give one for each, "
                "or one image for all."
            )
        yield map(_as_hole, frames_at(video, range(count)))


def _as_hole(mask: Any) -> np.ndarray:
    """Whatever is not black. If a mask has transparency, whatever is painted."""
    if isinstance(mask, np.ndarray):
        return np.atleast_3d(mask).any(-1)
    with opened(mask) as stored:
        is_exact = stored.format in ("PNG", "BMP", "TIFF", "GIF", "PPM")
        picture = turned_upright(stored)
        if (
            picture.has_transparency_data
            and not (alpha := np.asarray(picture.convert("RGBA"))[..., 3]).all()
        ):
            return alpha > 0
        values = np.atleast_3d(
            np.asarray(
                picture.convert("RGB") if picture.mode in ("P", "LA", "RGBA", "CMYK") else picture
            )
        ).max(-1)
    return values > (0 if is_exact or values.max() < _LOSSY_NOISE else _LOSSY_NOISE)
