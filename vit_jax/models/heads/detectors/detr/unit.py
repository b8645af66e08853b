"""UniT's classifier of images (Hu and Singh, 2021), which can share all its blocks with a DETR."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.roles import Roles
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import whole
from vit_jax.models.heads.detectors.detr.body import DetrBody
from vit_jax.models.heads.detectors.parts import dense
from vit_jax.models.heads.detectors.sets import for_each_image
from vit_jax.weights.adapt import Adaptation


class Unit(DetrBody):
    """Images -> logits [N, num_classes], from the first of its queries."""

    gives = "classes"
    kin = ("detr",)
    class_layers = ("head",)

    queries: Count = 25

    def __call__(self, images: Array, train: bool = False) -> Any:  # type: ignore[override]
        return self.outputs(images, whole(images), train)

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Array:
        x = self.project(self.backbone_maps(images, train)[-1])
        seen = self.encode(x, images, sizes, train)
        first = self.answer(for_each_image(self.query_table(), images), seen, train)[:, -1, 0]
        hidden = jnp.float32(nn.gelu(dense(first, self.detector_width, "pre_logits")))
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="head")(hidden)

    def roles(self) -> Roles:
        """Its own layers learn fast, so that the shared ones can learn slowly."""
        rates = dict.fromkeys(("query_table", "pre_logits", "head"), 30.0)
        return dataclasses.replace(super().roles(), rates=rates)

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        fit.allow("classifier", "no_object", "box", "pre_logits")


register_head("unit", Unit, "resnet50")
