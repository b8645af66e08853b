"""Sparse R-CNN (Sun et al., 2021): learned boxes, each with a vector that filters its own crop."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.boxes.geometry import extent, moved, to_corners
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.sampling import crops
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.parts import RARE, FeaturePyramid, dense, last_layer, layer_norm
from vit_jax.models.heads.detectors.sets import Guesses, SetDetector, for_each_image

_CROP = 7


class DynamicBlock(Block):
    """Its context is a crop [N, Q, cells, D] for each token, which makes two filters for it."""

    def read_context(self, x: Array, visibility: Any, train: bool) -> Array:
        width = x.shape[-1]
        filters = dense(x, 2 * width * max(width // 4, 1), "filters")
        down, up = jnp.unstack(filters.reshape(*x.shape[:2], 2, width, -1), axis=2)
        y = nn.relu(layer_norm(visibility.context @ down, "down_norm"))
        y = nn.relu(layer_norm(y @ up.swapaxes(-1, -2), "up_norm"))
        return nn.relu(layer_norm(dense(y.reshape(*x.shape[:2], -1), width, "out"), "out_norm"))


class Stage(nn.Module):
    """Tokens and their crops -> new tokens, logits, and the steps of their boxes."""

    classes: int
    block: Any

    @nn.compact
    def __call__(self, x: Array, seen: Array, train: bool) -> tuple[Array, Array, Array]:
        x = DynamicBlock(**self.block, name="block")(x, Visibility(context=seen), None, train)

        def hidden(y: Array, name: str, depth: int) -> Array:
            for n in range(depth):
                y = dense(y, y.shape[-1], f"{name}_{n}", use_bias=False)
                y = nn.relu(layer_norm(y, f"{name}_{n}_norm"))
            return y

        logits = last_layer(self.classes, "classifier", bias=RARE)(hidden(x, "class", 1))
        return x, logits, last_layer(4, "box")(hidden(x, "box", 3))


class SparseRcnn(SetDetector):
    """`decoder_depth` counts its stages.

    Attributes:
      tiled_start: the boxes start as tiles of the image, which a short run learns faster from.
        Otherwise each starts as the whole image.
    """

    strides = (4, 8, 16, 32)
    l1_form = staticmethod(jnp.asarray)
    small_options = dict(detector_width=64, detector_heads=4, detector_mlp_dim=256)  # noqa: RUF012
    small_options |= dict(decoder_depth=3, tiled_start=True)

    tiled_start: bool = False

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Guesses:
        grid, width = Grid.over(images.shape[1:3], self.strides), self.detector_width
        rows = in_a_row(
            FeaturePyramid(width, name="pyramid")(self.levels(images, self.strides, train))
        )
        table = self.param("query_table", nn.initializers.normal(1), (self.queries, width))
        start = self.param("box_table", lambda _: jnp.asarray(self._first_boxes()))
        start = to_corners(jnp.concatenate([start[:, :2], jnp.maximum(start[:, 2:], 1e-3)], -1))
        scale = extent(sizes)[:, None]
        x, boxes, guesses = for_each_image(table.astype(self.dtype), images), start * scale, []
        for n in range(self.decoder_depth):
            seen = jax.vmap(lambda *own: crops(own[0], grid, own[1], _CROP))(rows, boxes)
            stage = Stage(self.num_classes, self.block_fields(), name=f"stage_{n}")
            x, logits, steps = stage(x, seen.reshape(*x.shape[:2], -1, width), train)
            boxes = moved(boxes, steps, (0.5, 1))
            guesses.append((logits, boxes / scale))
            boxes = jax.lax.stop_gradient(boxes)
        return Guesses(*(jnp.stack(part, 1) for part in zip(*guesses, strict=True)))

    @nn.nowrap
    def _first_boxes(self) -> np.ndarray:
        """[Q, 4], as centres and sizes."""
        along = math.ceil(self.queries**0.5) if self.tiled_start else 1
        centres = (np.indices((along, along)).reshape(2, -1).T + 0.5) / along
        tiles = np.pad(centres, [(0, 0), (0, 2)], constant_values=min(2 / along, 1))
        return tiles[np.arange(self.queries) * len(tiles) // self.queries].astype(np.float32)


register_head("sparse_rcnn", SparseRcnn, "resnet50")
