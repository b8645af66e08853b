"""Boxes [..., 4]: their forms, their overlaps, and the steps from one to another."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

_TINY = 1e-9  # Keeps the gradient of two empty boxes finite.
_MOST_GROWTH = math.log(1000 / 16)


def sides(boxes: Array) -> Array:
    """[..., 2]: the width and the height."""
    return boxes[..., 2:] - boxes[..., :2]


def centre(boxes: Array) -> Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Array) -> Array:
    return sides(boxes)[..., 0] * sides(boxes)[..., 1]


def to_centres(boxes: Array) -> Array:
    """As (x, y, width, height) of the centre."""
    return jnp.concatenate([centre(boxes), sides(boxes)], -1)


def to_corners(centred: Array) -> Array:
    middle, half = centred[..., :2], centred[..., 2:] / 2
    return jnp.concatenate([middle - half, middle + half], -1)


def extent(size: Array) -> Array:
    """(height, width) [..., 2] -> [..., 4], by which a box in pixels is divided to be relative."""
    return jnp.tile(size[..., ::-1], 2).astype(jnp.float32)


def clip(boxes: Array, size: Array) -> Array:
    return jnp.clip(boxes, 0, extent(size))


def iou(first: Array, second: Array) -> Array:
    """Intersection over union. The two broadcast, so `a[:, None], b` gives all pairs."""
    shared, union = _overlap(first, second)
    return shared / union


def generalised_iou(first: Array, second: Array) -> Array:
    """Less the share of their hull that neither covers (Rezatofighi et al., 2019)."""
    shared, union = _overlap(first, second)
    hull = jnp.maximum(first[..., 2:], second[..., 2:])
    hull = jnp.maximum(hull - jnp.minimum(first[..., :2], second[..., :2]), 0)
    whole = jnp.maximum(hull[..., 0] * hull[..., 1], _TINY)
    return shared / union - (whole - union) / whole


def moved(boxes: Array, steps: Array, scales: Sequence[float] = (1, 1)) -> Array:
    """R-CNN's `steps`: shifts in sides of the box, and logarithms of the growth of each side.

    `scales` has a factor for the shifts, and one for the logarithms.
    """
    steps = steps * np.repeat(np.float32(scales), 2)
    growth = jnp.exp(jnp.clip(steps[..., 2:], -_MOST_GROWTH, _MOST_GROWTH))
    middle = centre(boxes) + steps[..., :2] * sides(boxes)
    return to_corners(jnp.concatenate([middle, growth * sides(boxes)], -1))


def steps_between(boxes: Array, targets: Array) -> Array:
    """What `moved` needs to take `boxes` to `targets`."""
    shifts = (centre(targets) - centre(boxes)) / sides(boxes)
    return jnp.concatenate([shifts, jnp.log(jnp.maximum(sides(targets), _TINY) / sides(boxes))], -1)


def _overlap(first: Array, second: Array) -> tuple[Array, Array]:
    inner = jnp.minimum(first[..., 2:], second[..., 2:])
    inner = jnp.maximum(inner - jnp.maximum(first[..., :2], second[..., :2]), 0)
    shared = inner[..., 0] * inner[..., 1]
    return shared, jnp.maximum(area(first) + area(second) - shared, _TINY)
