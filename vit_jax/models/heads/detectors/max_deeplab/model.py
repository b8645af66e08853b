"""MaX-DeepLab (Wang et al., 2021): the pixels of an image choose among slots, each of one class."""

from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from vit_jax.core.fields import Count
from vit_jax.layers.block import Block, ReadingBlock, Visibility
from vit_jax.layers.resize import resize_maps
from vit_jax.models.common.model import check_heads
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, OnePassDetector, Targets
from vit_jax.models.heads.detectors.detr.body import check_waves
from vit_jax.models.heads.detectors.detr.masks import on_canvas
from vit_jax.models.heads.detectors.detr.positions import cell_positions, real_cells
from vit_jax.models.heads.detectors.max_deeplab.losses import Slots, image_losses
from vit_jax.models.heads.detectors.parts import (
    convolved,
    dense,
    group_norm,
    last_layer,
    layer_norm,
)
from vit_jax.models.heads.detectors.sets import for_each_image

_SURE_SLOT, _SURE_PIXEL = 0.7, 0.4


class MaxDeepLab(OnePassDetector):
    """Gives each pixel's slot in `slots` [N, H, W], and `labels` and `scores` [N, detections].

    Slots count from 1, and 0 marks a pixel that no slot is sure of.

    Attributes:
      path_depth: the blocks in which the pixels and the slots meet.
    """

    gives = "segments"
    strides = (4, 8, 16, 32)
    small_options = dict(detector_width=96, detector_heads=4, detector_mlp_dim=192)  # noqa: RUF012
    small_options |= dict(path_depth=2, detections=32)

    detections: Annotated[Count, Field(le=255)] = 128
    path_depth: Count = 3
    detector_heads: Count = 8
    detector_mlp_dim: Count = 1024

    @property
    def mask_side(self) -> int:
        return 160

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Slots:
        """With the pixels as [N, H / 4, W / 4]."""
        *finer, middle, last = self.levels(images, self.strides, train)
        width = self.detector_width
        x = _joined(convolved(last, width, 1, "projection"), middle, "lateral")
        positions, is_real = cell_positions(x, real_cells(x, images, sizes))
        x, is_real = x + positions.reshape(x.shape).astype(x.dtype), is_real.reshape(x.shape[:3])
        table = self.param("slot_table", nn.initializers.normal(1), (self.detections, width))
        memory = for_each_image(table, images).astype(x.dtype)
        for n in range(self.path_depth):
            x, memory = self._dual_path(x, memory, is_real, n, train)
        x, memory = layer_norm(x, "pixel_norm"), layer_norm(memory, "slot_norm")
        for n, skip in enumerate(finer[::-1]):
            x = _joined(convolved(x, width // 2, 1, f"narrowing_{n}"), skip, f"lateral_{n}")
            x = nn.relu(group_norm(convolved(x, width // 2, 3, f"conv_{n}"), f"norm_{n}"))
        features = layer_norm(convolved(x, width // 2, 1, "features"), "feature_norm")
        filters = dense(nn.relu(dense(memory, width, "filter_hidden")), width // 2, "filters")
        masks = jnp.einsum("nyxd,nqd->nyxq", features, layer_norm(filters, "filter_norm"))
        hidden, classes = nn.relu(dense(memory, width, "class_hidden")), max(self.num_classes, 1)
        return Slots(
            last_layer(classes + 1, "slot_classifier")(hidden),
            jnp.float32(masks) * (width // 2) ** -0.5,
            last_layer(classes, "pixel_classifier")(x),
            jnp.float32(features),
        )

    def _dual_path(
        self, x: Array, memory: Array, is_real: Array, n: int, train: bool
    ) -> tuple[Array, Array]:
        """Pixels attend along their row and their column, and to the slots. Slots attend to all."""
        fields: Any = dict(mlp_dim=self.detector_mlp_dim, heads=self.detector_heads)
        fields |= dict(activation="relu", dtype=self.dtype)
        for name in ("rows", "columns"):
            mask = is_real.reshape(-1, 1, 1, x.shape[2])
            along = Block(**fields, name=f"{name}_{n}")
            lines = along(x.reshape(-1, *x.shape[2:]), Visibility(mask), None, train)
            x, is_real = lines.reshape(x.shape).swapaxes(1, 2), is_real.swapaxes(1, 2)
        pixels = x.reshape(x.shape[0], -1, x.shape[-1])
        both = layer_norm(jnp.concatenate([memory, pixels], 1), f"context_norm_{n}")
        mask = jnp.pad(
            is_real.reshape(x.shape[0], -1), [(0, 0), (self.detections, 0)], constant_values=True
        )
        to_slots = Visibility(context=both[:, : self.detections])
        to_all = Visibility(context=both, context_mask=mask[:, None, None])
        pixels = ReadingBlock(**fields, name=f"pixels_{n}")(pixels, to_slots, None, train)
        memory = ReadingBlock(**fields, name=f"slots_{n}")(memory, to_all, None, train)
        return pixels.reshape(x.shape), memory

    @nn.nowrap
    def decode(self, outputs: Slots, sizes: Array) -> Found:
        chances = nn.softmax(outputs.classes)[..., :-1]
        scores = jnp.where(chances.max(-1) > _SURE_SLOT, chances.max(-1), 0)
        masks = nn.softmax(resize_maps(outputs.masks, self._canvas(outputs)))
        slots = masks.argmax(-1)
        is_sure = (masks.max(-1) > _SURE_PIXEL) & (jax.vmap(jnp.take)(scores, slots) > 0)
        slots = jnp.where(is_sure, slots + 1, 0).astype(jnp.uint8)
        return dict(slots=slots, labels=chances.argmax(-1), scores=scores)

    @nn.nowrap
    def criterion(self, outputs: Slots, sizes: Array, targets: Targets) -> Losses:
        shares = on_canvas(targets, self._canvas(outputs), outputs.masks.shape[1:3])
        shares = shares.reshape(*shares.shape[:2], -1).swapaxes(1, 2)
        truth = shares.argmax(-1, keepdims=True) == np.arange(shares.shape[-1])
        truth &= shares.sum(-1, keepdims=True) >= 0.5
        flat = Slots(*(x.reshape(len(x), -1, x.shape[-1]) for x in outputs))
        return jax.vmap(image_losses)(flat, truth, targets.labels)

    @nn.nowrap
    def _canvas(self, outputs: Slots) -> tuple[int, ...]:
        return tuple(self.strides[0] * side for side in outputs.masks.shape[1:3])

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_heads(self.detector_heads, self.detector_width)
        check_waves(self.detector_width)


def _joined(coarse: Array, fine: Array, name: str) -> Array:
    return resize_maps(coarse, fine.shape[1:3]) + convolved(fine, coarse.shape[-1], 1, name)


register_head("max_deeplab", MaxDeepLab, "resnet50")
