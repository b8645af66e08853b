"""ATSS (Zhang et al., 2020): one anchor for each cell, and a threshold for each object."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.boxes.geometry import moved
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.matching import adaptively
from vit_jax.layers.convolution import Conv
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, OnePassDetector, Targets
from vit_jax.models.heads.detectors.losses import focal_sum, overlap_sum
from vit_jax.models.heads.detectors.parts import RARE, FeaturePyramid, Tower

_ANCHOR = 8  # Its side, in strides.


class Cells(NamedTuple):
    """`logits` [N, P, classes], `boxes` [N, P, 4], and the logits [N, P] of `centred`ness."""

    grid: Grid
    logits: Array
    boxes: Array
    centred: Array


class Atss(OnePassDetector):
    small_options = dict(detector_width=96, tower_depth=2)  # noqa: RUF012

    tower_depth: Count = 4

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Cells:
        grid, width = Grid.over(images.shape[1:3], self.strides), self.detector_width
        maps = FeaturePyramid(width, 2, name="pyramid")(
            self.levels(images, self.strides[:3], train)
        )

        def branch(name: str, outputs: int, last: str) -> Array:
            tower = Tower(width, self.tower_depth, name=f"{name}_tower")
            end = Conv(outputs, 3, use_bias=True, init_std=0.01, name=last)
            return in_a_row([end(tower(x)) for x in maps])

        logits, found = branch("class", self.num_classes, "classifier"), branch("box", 5, "box")
        scales = self.param("level_scales", nn.initializers.ones, (len(maps), 1))[grid.levels]
        boxes = moved(grid.anchors(_ANCHOR), found[..., :4] * scales, (0.1, 0.2))
        return Cells(grid, logits + RARE, boxes, found[..., 4])

    def decode(self, outputs: Cells, sizes: Array) -> Found:
        is_inside = jax.vmap(outputs.grid.inside)(sizes)
        scores = nn.sigmoid(outputs.logits) * (nn.sigmoid(outputs.centred) * is_inside)[..., None]
        choose = functools.partial(self.best_apart, overlap=0.6)
        return jax.vmap(choose)(outputs.boxes, jnp.sqrt(scores), sizes)

    def criterion(self, outputs: Cells, sizes: Array, targets: Targets) -> Losses:
        def losses(
            logits: Array, boxes: Array, centred: Array, size: Array, own: Targets
        ) -> Losses:
            owners, wanted = assign(outputs.grid, size, own)
            apart = optax.sigmoid_binary_cross_entropy(centred, wanted).sum(where=owners >= 0)
            overlap = overlap_sum(boxes, owners, own.boxes, wanted)
            return dict(
                class_loss=focal_sum(logits, owners, own.labels) / own.usual["positives"],
                overlap_loss=2 * overlap / own.usual["centredness"],
                centre_loss=apart / own.usual["positives"],
            )

        return jax.vmap(losses)(*outputs[1:], sizes, targets)

    @nn.nowrap
    def counts(self, canvas: Sequence[int], sizes: Array, targets: Targets) -> dict[str, Array]:
        for_image = functools.partial(assign, Grid.over(canvas, self.strides))
        owners, centredness = jax.vmap(for_image)(sizes, targets)
        return dict(positives=(owners >= 0).sum(1), centredness=centredness.sum(1))


def assign(grid: Grid, size: Array, own: Targets) -> tuple[Array, Any]:
    """[P] each: the object of each anchor, and how near that object's centre it is, up to 1."""
    owners = adaptively(grid.anchors(_ANCHOR), grid.inside(size), grid.counts, own.boxes, own.real)
    before, after = grid.points - own.boxes[owners, :2], own.boxes[owners, 2:] - grid.points
    shares = jnp.minimum(before, after) / jnp.maximum(before, after)
    return owners, jnp.sqrt(jnp.where(owners >= 0, shares.prod(-1), 0))


register_head("atss", Atss, "resnet50")
