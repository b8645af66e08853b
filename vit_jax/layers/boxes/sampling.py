"""Reads feature maps between their cells. `rows` [P, C] holds all levels of a `Grid`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.boxes.geometry import area, sides
from vit_jax.layers.boxes.grid import Grid

_FINEST_SIDE = 56  # A box goes to the next level each time that its side doubles this.
_SAMPLES = 2  # Along each side of a crop's cell.


def sample(rows: Array, grid: Grid, level: Any, places: Array, weights: Any = None) -> Array:
    """Bilinear, with zeros beyond the edges: [..., C] for `places` [..., 2].

    A place is (x, y) in cells of its `level`, where 0 is the centre of the first. With `weights`
    [..., K], it gives the weighted sum over the last K places.
    """
    height, width = jnp.asarray(np.transpose(grid.shapes))[:, level][..., None]
    corner = jnp.floor(places)
    part, corner = places - corner, corner.astype(jnp.int32)
    right, below = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
    x, y = corner[..., :1] + right, corner[..., 1:] + below
    shares = jnp.where(right, part[..., :1], 1 - part[..., :1])
    shares *= jnp.where(below, part[..., 1:], 1 - part[..., 1:])
    shares *= (x >= 0) & (x < width) & (y >= 0) & (y < height)
    start = jnp.asarray(grid.starts)[level][..., None]
    index = start + y.clip(0, height - 1) * width + x.clip(0, width - 1)
    if weights is not None:
        both = index, shares * weights[..., None]
        index, shares = (each.reshape(*each.shape[:-2], -1) for each in both)
    # In float32, since the gradient adds many small parts into each row.
    taken = jnp.asarray(rows, jnp.float32).at[index].get(mode="promise_in_bounds")
    return (taken * shares[..., None]).sum(-2).astype(rows.dtype)


def crops(rows: Array, grid: Grid, boxes: Array, side: int) -> Array:
    """RoIAlign (He et al., 2017): [R, side, side, C], each from the level that suits its box."""
    boxes = jax.lax.stop_gradient(boxes)
    doublings = jnp.floor(jnp.log2(jnp.sqrt(area(boxes)) / _FINEST_SIDE + 1e-6))
    level = doublings.astype(jnp.int32).clip(0, len(grid.shapes) - 1)[:, None, None, None]
    cells = np.indices((side, side))[::-1].transpose(1, 2, 0)[:, :, None]
    within = (np.indices((_SAMPLES, _SAMPLES))[::-1].reshape(2, -1).T + 0.5) / _SAMPLES
    boxes = boxes[:, None, None, None] / jnp.asarray(grid.strides)[level][..., None]
    places = boxes[..., :2] + sides(boxes) * np.float32((cells + within) / side) - 0.5
    ends = jnp.asarray(grid.shapes)[level][..., ::-1]
    is_near = ((places >= -1) & (places <= ends)).all(-1)  # Those read the nearest edge.
    return sample(rows, grid, level, places.clip(0, ends - 1), is_near / _SAMPLES**2)


def deformed_patches(rows: Array, grid: Grid, offsets: Array) -> Array:
    """[P, K * C]: what lies at K `offsets` [P, K, 2] from each cell, as (x, y) in cells.

    A linear layer on them is a deformable convolution (Dai et al., 2017).
    """
    patches = sample(rows, grid, grid.levels[:, None], grid.cells[:, None] + offsets)
    return patches.reshape(len(patches), -1)


def mask_crops(masks: Array, frames: Array, boxes: Array, size: Sequence[int]) -> Array:
    """[R, *size]: the part within `boxes` of `masks` [R, S, S], which fill `frames`."""
    stored = masks.shape[-1]

    def mixer(axis: int) -> Array:
        steps = (np.arange(size[1 - axis], dtype=np.float32) + 0.5) / size[1 - axis]
        places = boxes[:, axis, None] + sides(boxes)[:, axis, None] * steps
        places = (places - frames[:, axis, None]) / jnp.maximum(sides(frames)[:, axis, None], 1e-3)
        cells = (stored * places - 0.5).clip(0, stored - 1)[..., None]
        is_within = ((places >= 0) & (places <= 1))[..., None]
        return jnp.maximum(1 - jnp.abs(cells - np.arange(stored)), 0) * is_within

    return jnp.einsum("ryh,rhw,rxw->ryx", mixer(1), masks.astype(jnp.float32), mixer(0))
