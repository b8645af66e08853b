"""What RepPoints' cells are to learn from one image, besides ATSS's assignment."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.boxes.geometry import area, centre, sides
from vit_jax.layers.boxes.grid import Grid
from vit_jax.layers.boxes.matching import NONE
from vit_jax.models.heads.detectors.base import Losses, Targets
from vit_jax.models.heads.detectors.losses import focal, smooth_sum

SCALE = 4  # The side of a level's usual object, in strides.
_CORNER_IOU = 0.7


def nearest_cells(grid: Grid, usable: Array, own: Targets) -> Array:
    """[P]: each object takes the cell nearest its centre, on the level that suits its size."""
    extent = jnp.maximum(sides(own.boxes), 1e-6)
    level = jnp.floor(jnp.log2(extent / (SCALE * grid.strides[0])).mean(-1))
    fits = usable & (grid.levels == level.clip(0, len(grid.shapes) - 1)[:, None])
    far = jnp.square((grid.points - centre(own.boxes)[:, None]) / extent[:, None]).sum(-1)
    far = jnp.where(fits & own.real[:, None], far, jnp.inf)
    return _settled(jnp.where(_is_least(far), far, jnp.inf))


def corner_losses(grid: Grid, corners: Array, usable: Array, own: Targets) -> Losses:
    """On every level, the cell nearest a corner learns that it is one, and the shift to it."""
    radius, cuts = _radius(sides(own.boxes))[:, None], grid.starts[1:]

    def losses(guesses: Array, places: Array) -> tuple[Array, Array]:
        far = jnp.square(grid.points - places[:, None]).sum(-1)
        far = jnp.where(usable & own.real[:, None], far, jnp.inf)
        is_peak = jnp.concatenate([_is_least(x) for x in jnp.split(far, cuts, 1)], 1)
        owners = _settled(jnp.where(is_peak, far, jnp.inf))
        bump = jnp.exp(-far / (2 * jnp.square((2 * radius + 1) / 6))) * (far < jnp.square(radius))
        # CornerNet's focal loss, which spares the cells beside a corner.
        weights = jnp.where(owners >= 0, 1 / 0.25, (1 - bump.max(0)) ** 4 / 0.75)
        heat = (weights * focal(guesses[:, 0], owners >= 0)).sum(where=usable)
        shifts = (places[owners] - grid.points) / grid.steps
        return heat, smooth_sum(guesses[:, 1:] - shifts, owners >= 0)

    heat, shift = jax.vmap(losses, 1)(corners, own.boxes.reshape(-1, 2, 2))
    usual = len(grid.shapes) * own.usual["objects"]
    return dict(corner_loss=0.25 * heat.mean() / usual, shift_loss=shift.mean() / usual)


def foreground_loss(grid: Grid, logits: Array, usable: Array, own: Targets) -> Array:
    """Whether each cell lies in a box of each class. Small boxes count as much as large ones."""
    points, boxes = grid.points, own.boxes[:, None]
    holds = ((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(-1) & usable
    each = holds / jnp.maximum(area(boxes), 1) * own.real[:, None]
    weights = jnp.zeros(logits.shape[::-1]).at[own.labels].max(each).T
    inside = (weights * focal(logits, True)).sum() / jnp.maximum(weights.sum(), 1e-12)
    outside = focal(logits, False).sum(where=usable[:, None] & (weights == 0))
    return inside + outside / jnp.maximum((weights > 0).sum(), 1)


def _is_least(far: Array) -> Array:
    """For [G, P], the first least of each row."""
    return far.argmin(1)[:, None] == np.arange(far.shape[1])


def _settled(far: Array) -> Array:
    """[P]: the nearest of the objects that claim a cell."""
    return jnp.where(jnp.isfinite(far.min(0)), far.argmin(0), NONE)


def _radius(extent: Array) -> Array:
    """How far both corners may move and leave the IoU at 0.7. Moving inwards is the worst."""
    total, product = extent.sum(-1), extent.prod(-1)
    return (total - jnp.sqrt(total**2 - 4 * (1 - _CORNER_IOU) * product)) / 4
