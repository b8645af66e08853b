"""Cuts the tiles that a model of photos trains on. All are uint8 [H, W, C]."""

import math
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields, PositiveShare
from vit_jax.data.image.decoding import as_picture
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.restoration.damage import Job, bicubic

_MARGIN = 2  # Of small pixels about a tile, which the bicubic filter reads.
_MOST_TURN, _MOST_ZOOM = math.radians(12), 1.2


class TileAugmentation(Fields):
    tiles: Count = 4  # So many are cut from each photo of a batch.
    flip: bool = True  # Mirror half of the tiles.
    turn: bool = True  # Turn tiles by quarters, unless they come from pairs.
    min_scale: PositiveShare = 0.6  # Shrink half of the photos, to at least this share. Not pairs.


def pixels_of(item: Any, view: Preprocessing) -> np.ndarray:
    return np.atleast_3d(np.asarray(view.decode(item)))


def aligned(
    good: np.ndarray, damaged: np.ndarray, scale: int, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Without the last rows and columns of either that the other lacks."""
    large, small = np.array(good.shape[:2]), np.array(damaged.shape[:2])
    if (abs(large - scale * small) >= scale).any() or large.min() < scale:
        raise UserError(
            f"{name} is {small[1]}x{small[0]}, and its good photo {large[1]}x{large[0]}, "
            f"not {scale} times that."
        )
    rows, columns = np.minimum(large // scale, small)
    return good[: scale * rows, : scale * columns], damaged[:rows, :columns]


def at_least(pixels: np.ndarray, size: Any) -> np.ndarray:
    """Mirrored beyond the bottom and the right, if it is smaller."""
    missing = np.maximum(np.subtract(size, pixels.shape[:2]), 0)
    return (
        np.pad(pixels, [*((0, x) for x in missing), (0, 0)], "symmetric")
        if missing.any()
        else pixels
    )


def cut(pixels: np.ndarray, corner: Any, size: Any) -> np.ndarray:
    return pixels[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]


def shrunk_at_random(
    good: np.ndarray, augment: TileAugmentation, rng: np.random.Generator
) -> np.ndarray:
    share = rng.uniform(augment.min_scale, 1) if rng.random() < 0.5 else 1
    return bicubic(good, tuple(max(round(share * x), 1) for x in good.shape[:2]))


def from_good(
    good: np.ndarray, job: Job, size: Any, augment: TileAugmentation, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A damaged tile of that `size`, and the good one."""
    if augment.turn:
        good = np.rot90(good, rng.integers(4))
    if augment.flip and rng.random() < 0.5:
        good = good[:, ::-1]
    return cut_and_damaged(good, job, size, rng)[:2]


def cut_and_damaged(
    good: np.ndarray, job: Job, size: Any, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """And the row and the column of their centre in `good`."""
    size, margin = np.array(size), np.full(2, _MARGIN)
    wide = job.scale * (size + 2 * margin)
    good = at_least(good, wide)
    corner = rng.integers(good.shape[:2] - wide + 1)
    damaged = job.damage(good := cut(good, corner, wide), rng)
    return (
        cut(damaged, margin, size),
        cut(good, job.scale * margin, job.scale * size),
        corner + wide / 2,
    )


def from_pair(
    good: np.ndarray,
    damaged: np.ndarray,
    size: Any,
    augment: TileAugmentation,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """As `from_good`, for what `aligned` gives."""
    scale, size = len(good) // len(damaged), np.array(size)
    good, damaged = at_least(good, scale * size), at_least(damaged, size)
    corner, step = (
        rng.integers(damaged.shape[:2] - size + 1),
        -1 if augment.flip and rng.random() < 0.5 else 1,
    )
    return cut(damaged, corner, size)[:, ::step], cut(good, scale * corner, scale * size)[:, ::step]


def another_view(
    good: np.ndarray, centre: np.ndarray, size: Any, rng: np.random.Generator
) -> np.ndarray:
    """Of that `size`: the part about `centre`, a little turned, moved and zoomed."""
    angle, zoom = rng.uniform(-_MOST_TURN, _MOST_TURN), _MOST_ZOOM ** rng.uniform(-1, 1)
    cos, sin, sides = zoom * math.cos(angle), zoom * math.sin(angle), np.array(size[::-1])
    matrix = np.array([[cos, sin], [-sin, cos]])
    start = centre[::-1] + rng.uniform(-0.1, 0.1, 2) * sides - matrix @ sides / 2
    how = (
        Image.Transform.AFFINE,
        np.column_stack([matrix, start]).ravel().tolist(),
        Image.Resampling.BICUBIC,
    )
    return np.atleast_3d(np.asarray(as_picture(good).transform(tuple(sides.tolist()), *how)))
