"""Non-maximum suppression, with a fixed number of results."""

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.boxes.geometry import iou


def suppress(
    boxes: Array, scores: Array, groups: Array, overlap: float, count: int
) -> tuple[Array, Array]:
    """The places and the scores of the best `count` of `boxes` [P, 4], by falling score.

    A box gives way to a better one of its group if their IoU is above `overlap`. Scores are above
    0. A box with the score 0 is never taken, and such results fill up the rest.
    """

    def take(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = left.argmax()
        is_beaten = (groups == groups[best]) & (iou(boxes[best], boxes) > overlap)
        is_beaten |= jnp.arange(len(left)) == best  # A box of no area does not overlap itself.
        return jnp.where(is_beaten, 0, left), (best, left[best])

    groups = jnp.asarray(groups)
    return jax.lax.scan(take, scores, length=count)[1]
