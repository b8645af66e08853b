"""What every built-in image model has: feature maps, and a linear head on pooled features."""

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import check_count, check_number

BOTH_HEADS = "both_heads"  # Make this collection mutable to get a distilled model's logits apart.


class Backbone(nn.Module, abc.ABC):
    """Images [N, H, W, C] -> float32 logits [N, num_classes], or features if there are no classes.

    Attributes:
      head_bias: the head's initial bias. Its kernel starts at zero.
      remat: recompute each block in the backward pass instead of keeping its activations.
      dtype: the type to compute in. Weights are float32.
    """

    takes: ClassVar[tuple[str, ...]] = ("image",)  # The kinds of `InputFormat` that can feed it.
    usual_shape: ClassVar[tuple[int, ...]] = (224, 224, 3)  # Of the input that sizes are given for.

    num_classes: int = 1000
    head_bias: float = 0.0
    remat: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        last = self.feature_maps(images, train)[-1]
        return self.classify(self.pooled(last.astype(jnp.float32)))

    @abc.abstractmethod
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        """[N, h, w, C] each, from the shallowest to the deepest, before any last norm."""

    def pooled(self, last: Array) -> Array:
        """The last feature map -> [N, C]."""
        return last.mean((1, 2))

    def classify(self, features: Array) -> Array:
        """Of [N, D]; or of [N, 2, D], which gives the mean over a class and a distillation head."""
        if self.num_classes:
            return Head(self.num_classes, self.head_bias, name="head")(features)
        return features if features.ndim == 2 else features.mean(1)

    @staticmethod
    def options_at(
        options: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int]
    ) -> dict[str, Any]:
        """Those of `options` that change when trained weights go to another resolution."""
        return {}

    @nn.nowrap
    def check(self) -> None:
        """Refuses bad options, and may turn lists into tuples."""

    def __post_init__(self) -> None:
        check_count("num_classes", self.num_classes, least=0)
        check_number("head_bias", self.head_bias, least=-math.inf)
        self.check()
        super().__post_init__()


class Head(nn.Module):
    """All of it lies under `head/`, so that it is reset, and given its rate, as one."""

    classes: int
    bias: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        init: dict[str, Any] = dict(
            kernel_init=nn.initializers.zeros, bias_init=nn.initializers.constant(self.bias)
        )
        first = nn.Dense(self.classes, **init)
        nn.share_scope(self, first)
        if features.ndim == 2:
            return first(features)
        second = nn.Dense(self.classes, **init, name="distillation")
        logits = first(features[:, 0]), second(features[:, 1])
        if not self.is_initializing():
            self.sow(BOTH_HEADS, "logits", logits)
        return (logits[0] + logits[1]) / 2
