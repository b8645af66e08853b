"""RepPoints v2 (Chen et al., 2020): nine points outline an object, and corner maps check them."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.matching import adaptively
from vit_jax.layers.boxes.sampling import deformed_patches
from vit_jax.layers.convolution import Conv
from vit_jax.layers.linear import Linear, kernel_init
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, OnePassDetector, Targets
from vit_jax.models.heads.detectors.losses import focal_sum, smooth_sum
from vit_jax.models.heads.detectors.parts import (
    RARE,
    FeaturePyramid,
    Tower,
    convolved,
    group_norm,
    last_layer,
)
from vit_jax.models.heads.detectors.reppoints import targets as wanted

_POINTS = 9
_STEERING = 0.1  # The share of the gradient that reaches the points through what they sample.


class Cells(NamedTuple):
    """
    Attributes:
      logits, foreground: [N, P, classes].
      first, refined: boxes [N, P, 4].
      corners: [N, P, 2, 3]: for the top left and the bottom right, a logit and a shift in cells.
    """

    grid: Grid
    logits: Array
    first: Array
    refined: Array
    corners: Array
    foreground: Array


class Corner(nn.Module):
    """[N, h, w, C] -> [N, h, w, 3]. A corner sees the greatest values along its object's edges."""

    is_top_left: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        edges = (Tower(max(width // 4, 1), 1, name=f"edge_{axis}")(x) for axis in (1, 2))
        pooled = sum(
            jax.lax.associative_scan(jnp.maximum, edge, reverse=self.is_top_left, axis=axis)
            for axis, edge in enumerate(edges, 1)
        )
        y = group_norm(convolved(jnp.asarray(pooled), width, 3, "pooled"), "pooled_norm")
        y = nn.relu(y + group_norm(convolved(x, width, 1, "shortcut"), "shortcut_norm"))
        y = Tower(width, 1, 1, name="mix")(y)
        return Conv(3, 3, use_bias=True, init_std=0.01, name="out")(y) + np.float32([RARE, 0, 0])


class Level(nn.Module):
    """A map -> features for classes and for points, the first points, corners and foreground."""

    classes: int
    depth: int

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, ...]:
        width = x.shape[-1]
        for_classes, for_points = (
            Tower(width, self.depth, name=f"{name}_tower")(x) for name in ("class", "point")
        )
        shared = Tower(width, 1, name="shared")(for_points)
        foreground = last_layer(self.classes, "foreground_classifier", bias=RARE)(shared)
        hint = Tower(width, 1, 1, name="foreground")(shared)
        ends = (Corner(not n, name=f"corner_{n}")(shared + hint) for n in range(2))
        corners = jnp.concatenate([*ends], -1)
        hidden = nn.relu(convolved(for_points + hint, width, 3, "first_hidden"))
        points = last_layer(2 * _POINTS, "first")(hidden)
        both = (
            jnp.concatenate([y + hint, corners.astype(x.dtype)], -1)
            for y in (for_classes, for_points)
        )
        return *both, points, corners, foreground


class RepPoints(OnePassDetector):
    """The first two of a cell's points are the corners of its box."""

    small_options = dict(detector_width=64, tower_depth=1)  # noqa: RUF012

    tower_depth: Count = 3

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Cells:
        grid, width = Grid.over(images.shape[1:3], self.strides), self.detector_width
        maps = FeaturePyramid(width, 2, name="pyramid")(
            self.levels(images, self.strides[:3], train)
        )
        level = Level(self.num_classes, self.tower_depth, name="level")
        *features, points, corners, foreground = map(in_a_row, zip(*map(level, maps), strict=True))
        held = jax.lax.stop_gradient(points)
        offsets = (held + _STEERING * (points - held)).reshape(*points.shape[:2], _POINTS, 2)

        def deformed(rows: Array, name: str) -> Array:
            patches = jax.vmap(lambda *own: deformed_patches(own[0], grid, own[1]))(rows, offsets)
            how = dict(use_bias=False, kernel_init=kernel_init(0.01), dtype=self.dtype)
            return nn.relu(Linear(width, name=name, **how)(patches))

        classify = last_layer(self.num_classes, "classifier", bias=RARE)
        logits = classify(deformed(features[0], "class_deformed"))
        steps = last_layer(4, "refined")(deformed(features[1], "point_deformed"))
        first, refined = (
            np.tile(grid.points, 2) + x * grid.steps
            for x in (points[..., :4], held[..., :4] + steps)
        )
        return Cells(
            grid, logits, first, refined, corners.reshape(*points.shape[:2], 2, 3), foreground
        )

    def decode(self, outputs: Cells, sizes: Array) -> Found:
        def choose(logits: Array, boxes: Array, corners: Array, size: Array) -> Found:
            scores = nn.sigmoid(logits) * outputs.grid.inside(size)[:, None]
            return self.best_apart(snapped(outputs.grid, boxes, corners), scores, size, 0.6)

        return jax.vmap(choose)(outputs.logits, outputs.refined, outputs.corners, sizes)

    def criterion(self, outputs: Cells, sizes: Array, targets: Targets) -> Losses:
        grid = outputs.grid

        def losses(arrays: tuple[Array, ...], size: Array, own: Targets) -> Losses:
            cells, usable, usual = Cells(grid, *arrays), grid.inside(size), own.usual["objects"]

            def apart(boxes: Array, owners: Array) -> Array:
                return smooth_sum(
                    (boxes - own.boxes[owners]) / (wanted.SCALE * grid.steps), owners >= 0
                )

            first = jax.lax.stop_gradient(cells.first)
            owners = adaptively(first, usable, grid.counts, own.boxes, own.real)
            # The weights decide how many there are, so each image is divided by its own count.
            positives = jnp.maximum((owners >= 0).sum(), jnp.maximum(usual, 1))
            return dict(
                class_loss=focal_sum(cells.logits, owners, own.labels) / positives,
                first_loss=0.5
                * apart(cells.first, wanted.nearest_cells(grid, usable, own))
                / usual,
                refined_loss=apart(cells.refined, owners) / positives,
                **wanted.corner_losses(grid, cells.corners, usable, own),
                foreground_loss=0.1 * wanted.foreground_loss(grid, cells.foreground, usable, own),
            )

        return jax.vmap(losses)(outputs[1:], sizes, targets)


def snapped(grid: Grid, boxes: Array, corners: Array) -> Array:
    """Moves each corner of `boxes` [P, 4] to the likeliest of the four cells around it.

    Levels 1 and 2 ask the corners of level 0, and the others those of level 1. Level 0 stays.
    """
    asked = (grid.levels > 2).astype(int)[:, None, None]
    stride, shape = np.float32(grid.strides)[asked], np.int32(grid.shapes)[asked][..., ::-1]
    first = jnp.floor(boxes.reshape(-1, 2, 2) / stride - 0.5).astype(jnp.int32)
    cells = (first[:, :, None] + np.array([(0, 0), (1, 0), (0, 1), (1, 1)])).clip(0, shape - 1)
    index = grid.starts[asked] + cells[..., 1] * shape[..., 0] + cells[..., 0]  # [P, 2, 4]
    found = corners[index, np.arange(2)[:, None]]
    places = (cells + 0.5 + found[..., 1:]) * stride[..., None]
    best = jnp.take_along_axis(places, found[..., :1].argmax(2, keepdims=True), 2)
    return jnp.where(grid.levels[:, None] > 0, best.reshape(-1, 4), boxes)


register_head("reppoints", RepPoints, "resnet50")
