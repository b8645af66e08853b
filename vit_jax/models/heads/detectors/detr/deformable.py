"""Deformable DETR (Zhu et al., 2021): each token reads a few points of each level around it."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.boxes.geometry import to_corners
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.sampling import sample
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.roles import Roles
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors import parts
from vit_jax.models.heads.detectors.base import Losses, Targets
from vit_jax.models.heads.detectors.detr.body import check_waves
from vit_jax.models.heads.detectors.detr.positions import cell_positions, real_cells, waves
from vit_jax.models.heads.detectors.sets import Guesses, SetDetector, for_each_image

_FAR = 1e4  # The logit of a box that is no proposal.


class DeformableAttention(nn.Module):
    """From `x` [N, Q, D] to the `context` [N, P, D] of a grid, of which `is_real` [N, P] count.

    `places` [N, Q, levels, 2 or 4] has each query's point, or its centre and its size, from 0 to 1
    across each level.
    """

    grid: Grid
    heads: int
    points: int

    @nn.compact
    def __call__(self, x: Array, context: Array, is_real: Array, places: Array) -> Array:
        width, levels = x.shape[-1], len(self.grid.shapes)
        shape, cells = (
            (self.heads, levels, self.points),
            np.float32(self.grid.shapes)[:, None, ::-1],
        )
        values = parts.dense(context, (self.heads, width // self.heads), "value")
        offsets = parts.last_layer(2 * math.prod(shape), "offsets", 0, self._star(levels))(x)
        offsets, places = offsets.reshape(*x.shape[:2], *shape, 2), places[:, :, None, :, None]
        if places.shape[-1] == 4:
            offsets *= places[..., 2:] * cells / (2 * self.points)
        where = (places[..., :2] * cells + offsets - 0.5).reshape(*offsets.shape[:3], -1, 2)
        weights = parts.last_layer(math.prod(shape), "weights", 0)(x).reshape(where.shape[:-1])
        level = np.arange(levels).repeat(self.points)

        def read(values: Array, where: Array, weights: Array) -> Array:
            return sample(values, self.grid, level, where, weights)

        values *= is_real[..., None, None]
        y = jax.vmap(jax.vmap(read, 1, 1))(values, where, nn.softmax(weights))
        return parts.dense(y, width, "out", axis=(-2, -1))

    @nn.nowrap
    def _star(self, levels: int) -> np.ndarray:
        """Each head starts by looking its own way, a cell further with each point."""
        angles = 2 * np.pi * np.arange(self.heads) / self.heads
        ways = np.stack([np.cos(angles), np.sin(angles)], -1)[:, None, None]
        ways = ways / np.abs(ways).max(-1, keepdims=True) * np.arange(1, self.points + 1)[:, None]
        return np.float32(ways.repeat(levels, 1)).ravel()


class DeformableBlock(Block):
    """An encoder's block samples its own tokens. A decoder's attends, and samples the context."""

    grid: Any = None
    points: int = 4

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        if visibility.context is not None:
            return super().mix_tokens(x, visibility, train)
        return self._sample("attention", x, x, visibility)

    def read_context(self, x: Array, visibility: Visibility, train: bool) -> Array:
        return self._sample("cross_attention", x, visibility.context, visibility)

    def _sample(self, name: str, x: Array, context: Any, seen: Any) -> Array:
        attention = DeformableAttention(self.grid, self.heads, self.points, name=name)
        queries = x + seen.positions.astype(x.dtype)
        return attention(queries, context, seen.context_mask, seen.places)


class DeformableDetr(SetDetector):
    """
    Attributes:
      refine: each decoder block has its own last layers, and samples around the box before it.
      two_stage: the queries start from the encoder's best boxes. It needs `refine`.
      norm_groups: of each level's GroupNorm; 0 chooses by the width.
    """

    strides = (8, 16, 32, 64)
    small_options = dict(detector_width=128, detector_heads=4, detector_mlp_dim=256)  # noqa: RUF012
    small_options |= dict(encoder_depth=1, decoder_depth=2, queries=100, sampling_points=2)

    queries: Count = 300
    detector_mlp_dim: Count = 1024
    encoder_depth: Count = 6
    sampling_points: Count = 4
    refine: bool = True
    two_stage: bool = True
    norm_groups: int = 0

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Guesses:
        maps = self._projected(images, train)
        grid = Grid.over(images.shape[1:3], self.strides)
        real = jnp.stack([real_cells(x, images, sizes) for x in maps], 1)  # [N, levels, 2]
        each = [cell_positions(x, real[:, n], 0.5) for n, x in enumerate(maps)]
        positions, is_real = (jnp.concatenate(part, 1) for part in zip(*each, strict=True))
        table = self.param("level_table", nn.initializers.normal(1), (len(maps), maps[0].shape[-1]))
        centres = (grid.cells + 0.5) / real[:, grid.levels, ::-1]  # Across the image alone.
        filled = (real / np.float32(grid.shapes))[:, None, :, ::-1]

        def around(places: Array, positions: Array) -> Visibility:
            places = places[:, :, None] * jnp.tile(filled, places.shape[-1] // 2)
            return Visibility(context_mask=is_real, positions=positions, places=places)

        fields: Any = self.block_fields() | dict(grid=grid, points=self.sampling_points)
        encoder = Encoder(self.encoder_depth, fields, kind=DeformableBlock, name="encoder")
        memory = encoder(
            in_a_row(maps), around(centres, positions + table[grid.levels]), train=train
        )
        if self.two_stage:
            queries, places, proposed = self._propose(memory, centres, is_real, grid)
        else:
            shape = self.queries, 2 * self.detector_width
            table = self.param("query_table", nn.initializers.normal(1), shape)
            queries, proposed = for_each_image(table, images), None
            places = nn.sigmoid(parts.dense(queries[..., : shape[1] // 2], 2, "reference"))
        positions, x = jnp.split(queries.astype(self.dtype), 2, -1)
        guesses, ends = [], functools.cache(self._last_layers)
        for n in range(self.decoder_depth):
            seen = around(places, positions)._replace(context=memory)
            x = DeformableBlock(**fields, name=f"decoder_{n}")(x, seen, None, train)
            classify, regress = ends(n * self.refine)
            boxes = nn.sigmoid(regress(x).at[..., : places.shape[-1]].add(_logit(places)))
            guesses.append((classify(x), to_corners(boxes)))
            places = jax.lax.stop_gradient(boxes) if self.refine else places
        logits, boxes = (jnp.stack(part, 1) for part in zip(*guesses, strict=True))
        return Guesses(logits, boxes, proposed)

    def criterion(self, outputs: Guesses, sizes: Array, targets: Targets) -> Losses:
        """The proposals learn to tell objects of any class by their first logit."""
        losses = super().criterion(outputs, sizes, targets)
        if self.two_stage:
            alike = targets._replace(labels=jnp.minimum(targets.labels, 0))
            losses["proposal_loss"] = sum(super().criterion(outputs.more, sizes, alike).values())  # type: ignore[assignment]
        return losses

    def roles(self) -> Roles:
        return dataclasses.replace(super().roles(), rates={"*/offsets": 0.1, "reference": 0.1})

    def _projected(self, images: Array, train: bool) -> list[Array]:
        maps, width = self.levels(images, self.strides[:3], train), self.detector_width
        maps = [
            *(parts.convolved(x, width, 1, f"projection_{n}") for n, x in enumerate(maps)),
            parts.convolved(maps[-1], width, 3, "projection_3", stride=2),
        ]
        norm = functools.partial(parts.group_norm, groups=self.norm_groups)
        return [norm(x, f"projection_{n}_norm") for n, x in enumerate(maps)]

    def _propose(
        self, memory: Array, centres: Array, is_real: Array, grid: Grid
    ) -> tuple[Array, Array, Guesses]:
        """The queries [N, Q, 2D], their first boxes, and the guesses of all cells."""
        sides = jnp.broadcast_to(np.float32(0.05 * 2.0**grid.levels)[:, None], centres.shape)
        boxes = jnp.concatenate([centres, sides], -1)
        is_usable = (is_real & ((boxes > 0.01) & (boxes < 0.99)).all(-1))[..., None]
        x = parts.dense(memory * is_usable, self.detector_width, "proposer")
        x = parts.layer_norm(x, "proposer_norm")
        classify, regress = self._last_layers(self.decoder_depth)
        logits, boxes = (
            classify(x),
            nn.sigmoid(jnp.where(is_usable, regress(x) + _logit(boxes), _FAR)),
        )
        best = jax.lax.top_k(logits[..., 0], min(self.queries, sum(grid.counts)))[1]
        chosen = jax.lax.stop_gradient(jnp.take_along_axis(boxes, best[..., None], 1))
        positions = waves(chosen, self.detector_width // 2).astype(self.dtype)
        queries = parts.dense(positions, 2 * self.detector_width, "query_maker")
        every = Guesses(logits[:, None], to_corners(boxes)[:, None])
        return parts.layer_norm(queries, "query_maker_norm"), chosen, every

    def _last_layers(self, n: int) -> tuple[nn.Module, nn.Module]:
        classify = parts.last_layer(self.num_classes, f"classifier_{n}", bias=parts.RARE)
        size = 0 if n or self.two_stage else -2  # Without a box to start from, a small one.
        return classify, parts.BoxLayers((0, 0, size, size), name=f"box_{n}")

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_waves(self.detector_width)
        if self.two_stage and not self.refine:
            raise UserError("two_stage needs refine. Turn refine on, or two_stage off.")


def _logit(shares: Array) -> Array:
    return jnp.log(jnp.clip(shares, 1e-5, 1) / jnp.clip(1 - shares, 1e-5, 1))


register_head("deformable_detr", DeformableDetr, "resnet50")
