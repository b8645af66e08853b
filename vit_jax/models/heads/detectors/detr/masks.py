"""DETR's mask head: a query's attention over the image is refined into its object's mask."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.boxes.sampling import mask_crops
from vit_jax.layers.kernels.plain import masked_softmax
from vit_jax.layers.resize import resize_maps
from vit_jax.models.heads.detectors.base import Losses, Targets
from vit_jax.models.heads.detectors.losses import mask_terms
from vit_jax.models.heads.detectors.parts import convolved, dense, enlarged, group_norm

STRIDES = (16, 8, 4)
TARGET_SIDE = 112


class Scene(NamedTuple):
    """What the masks of N images are made of.

    Attributes:
      queries: [N, Q, D], from the decoder's last block.
      projected, encoded: [N, h, w, D], before and after the encoder.
      is_real: [N, h * w].
      finer: the backbone's maps at `STRIDES`.
    """

    queries: Array
    projected: Array
    encoded: Array
    is_real: Array
    finer: Sequence[Array]

    @classmethod
    def of(cls, queries: Array, projected: Array, seen: Any, finer: Sequence[Array]) -> "Scene":
        """`seen` is what the decoder saw."""
        is_real = seen.context_mask.reshape(projected.shape[0], -1)
        return cls(queries, projected, seen.context.reshape(projected.shape), is_real, finer)

    @property
    def frame(self) -> np.ndarray:
        """`canvas` as a box."""
        return np.array([0, 0, *self.canvas[::-1]], np.float32)

    @property
    def canvas(self) -> tuple[int, int]:
        """The pixels that a mask covers."""
        rows, columns = self.finer[-1].shape[1:3]
        return rows * STRIDES[-1], columns * STRIDES[-1]


class MaskHead(nn.Module):
    """A scene, and which of its queries [N, K] -> [N, K, H / 4, W / 4, outputs]."""

    heads: int
    outputs: int = 1

    @nn.compact
    def __call__(self, scene: Scene, chosen: Array) -> Array:
        queries = jnp.take_along_axis(scene.queries, chosen[..., None], 1)
        width, lead = queries.shape[-1], chosen.shape
        maps = self._attention(queries, scene)
        shared = jnp.broadcast_to(scene.projected[:, None], (*maps.shape[:-1], width))
        x = jnp.concatenate([shared, maps], -1).reshape(-1, *maps.shape[2:4], width + self.heads)
        x = _refined(_refined(x, x.shape[-1], 1), width // 2, 2)
        if self.is_initializing():
            self._amplify_attention(math.prod(maps.shape[2:]))
        for n, finer in enumerate(scene.finer, 1):
            skip = convolved(finer, x.shape[-1], 1, f"lateral_{n}")
            x = enlarged(x, skip.shape[1:3]).reshape(*lead, *skip.shape[1:]) + skip[:, None]
            x = _refined(x.reshape(-1, *skip.shape[1:]), max(x.shape[-1] // 2, 1), n + 2)
        x = convolved(x, self.outputs, 3, "out")
        return x.reshape(*lead, *x.shape[1:])

    def _amplify_attention(self, weights: int) -> None:
        """A query's `weights` add up to 1, so an ordinary kernel would hardly feel them."""
        layer: Any = self.get_variable("params", "conv_1")
        kernel = layer["kernel"].at[:, :, -self.heads :].multiply(4 * weights)
        self.put_variable("params", "conv_1", {**layer, "kernel": kernel})

    def _attention(self, queries: Array, scene: Scene) -> Array:
        """[N, K, h, w, heads]. One softmax spans the cells of all heads."""
        shape = self.heads, queries.shape[-1] // self.heads
        query, key = dense(queries, shape, "query"), dense(scene.encoded, shape, "key")
        scores = jnp.einsum("nkhd,nyxhd->nkyxh", query * shape[1] ** -0.5, key)
        is_real = scene.is_real.repeat(self.heads, 1)[:, None]
        weights = masked_softmax(scores.reshape(*scores.shape[:2], -1), is_real)
        return weights.reshape(scores.shape).astype(queries.dtype)


def _refined(x: Array, width: int, number: int) -> Array:
    x = convolved(x, width, 3, f"conv_{number}")
    return nn.relu(group_norm(x, f"norm_{number}", math.gcd(8, width)))


def finders(owners: Array, slots: int) -> Array:
    """[N, slots]: the query of each object, from the object of each query [N, Q]."""
    return (owners[:, None] == np.arange(slots)[:, None]).argmax(-1)


def on_canvas(targets: Targets, canvas: Sequence[int], size: Sequence[int]) -> Array:
    """[N, G, *size] from 0 to 1: the objects' masks across the whole canvas."""

    def paste(masks: Array, boxes: Array) -> Array:
        whole = jnp.broadcast_to(np.float32([0, 0, *canvas[::-1]]), boxes.shape)
        return mask_crops(masks, boxes, whole, size)

    return jax.vmap(paste)(targets.masks, targets.boxes) * targets.real[..., None, None]


def mask_losses(logits: Array, targets: Targets, canvas: Sequence[int]) -> Losses:
    """`logits` [N, G, h, w] are of each object's query, and are enlarged to the canvas."""

    @jax.checkpoint  # The enlarged masks are the largest arrays of the step.
    def terms(logits: Array, targets: Targets) -> Any:
        large = resize_maps(jnp.float32(logits).reshape(-1, *logits.shape[2:], 1), tuple(canvas))
        wanted = on_canvas(targets, canvas, canvas) >= 0.5
        return mask_terms(large[..., 0], wanted.reshape(-1, *canvas))

    focal, dice = (
        x.reshape(targets.real.shape).sum(1, where=targets.real) / targets.usual["objects"]
        for x in terms(logits, targets)
    )
    return dict(mask_loss=focal, dice_loss=dice)
