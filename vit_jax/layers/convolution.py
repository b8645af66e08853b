"""The convolution of the three kinds of ResNet."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.embeddings import check_images


class Conv(nn.Module):
    """[N, H, W, C] -> [N, H / stride, W / stride, features], rounded up; without a bias.

    Attributes:
      same: pad as TensorFlow's "SAME", which at stride 2 is uneven, and not evenly, as PyTorch.
      deviation: if given, each filter is centred and divided by this function of its variance.
        That is weight standardisation (Qiao et al., 2019).
    """

    features: int
    size: int
    stride: int = 1
    same: bool = False
    deviation: Callable[[Array], Array] | None = None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        check_images(x)
        init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", init, (self.size, self.size, x.shape[-1], self.features))
        if self.deviation:
            kernel = (kernel - kernel.mean((0, 1, 2))) / self.deviation(kernel.var((0, 1, 2)))
        return jax.lax.conv_general_dilated(
            x.astype(self.dtype),
            kernel.astype(self.dtype),
            (self.stride, self.stride),
            "SAME" if self.same else [(self.size // 2, self.size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
