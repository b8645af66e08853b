"""The region proposal network (Ren et al., 2015): a first guess of where objects are."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.layers.boxes import matching
from vit_jax.layers.boxes.geometry import clip, moved, sides, steps_between
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.suppression import suppress
from vit_jax.layers.convolution import Conv
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.models.heads.detectors.losses import smooth_sum
from vit_jax.models.heads.detectors.parts import last_layer

_SCALE, _RATIOS = 8, (0.5, 1, 2)
_SAMPLES = 256


class Proposer(nn.Module):
    """Maps -> [N, anchors, 5]: the logit that each anchor holds an object, and its steps."""

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> Array:
        width, dtype = maps[0].shape[-1], maps[0].dtype
        hidden = Conv(width, 3, dtype=dtype, use_bias=True, init_std=0.01, name="hidden")
        found = last_layer(5 * len(_RATIOS), "out")(in_a_row([nn.relu(hidden(x)) for x in maps]))
        return found.reshape(found.shape[0], -1, 5)


def propose(grid: Grid, guesses: Array, size: Array, count: int) -> tuple[Array, Array]:
    """One image's best `count` boxes, of as many from each level, and which of them are real."""
    guesses, starts = jax.lax.stop_gradient(guesses), len(_RATIOS) * grid.starts
    scores = nn.sigmoid(guesses[:, 0]) * grid.inside(size).repeat(len(_RATIOS))
    tops = [jax.lax.top_k(x, min(count, len(x)))[1] for x in jnp.split(scores, starts[1:])]
    chosen = jnp.concatenate([top + start for top, start in zip(tops, starts, strict=True)])
    levels = np.repeat(np.arange(len(tops)), [len(top) for top in tops])
    anchors = jnp.asarray(grid.anchors(_SCALE, _RATIOS))[chosen]
    boxes = clip(moved(anchors, guesses[chosen, 1:]), size)
    scores = scores[chosen] * (sides(boxes) > 0).all(-1)
    kept, scores = suppress(boxes, scores, jnp.asarray(levels), 0.7, count)
    return boxes[kept], scores > 0


def proposal_loss(grid: Grid, guesses: Array, size: Array, own: Targets, key: Array) -> Array:
    """Over 256 of one image's anchors, up to half of them on objects."""
    usable = grid.inside(size).repeat(len(_RATIOS))
    anchors = jnp.asarray(grid.anchors(_SCALE, _RATIOS))
    owners = matching.by_overlap(
        anchors * usable[:, None], own.boxes, own.real, 0.3, 0.7, rescue=True
    )
    owners = jnp.where(usable, owners, matching.IGNORED)
    places, owners = matching.balanced_sample(owners, _SAMPLES, 0.5, key)
    guesses, counted = guesses[places], owners != matching.IGNORED
    wrong = optax.sigmoid_binary_cross_entropy(guesses[:, 0], owners >= 0).sum(where=counted)
    errors = guesses[:, 1:] - steps_between(anchors[places], own.boxes[owners])
    return (wrong + smooth_sum(errors, owners >= 0)) / jnp.maximum(counted.sum(), 1)
