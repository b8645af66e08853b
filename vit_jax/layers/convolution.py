"""The convolutions of the three kinds of ResNet, and of ConvNeXt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.embeddings import check_images
from vit_jax.runtime import hardware

_convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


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
        x, kernel = x.astype(self.dtype), kernel.astype(self.dtype)
        sides, strides = x.shape[1:3], (self.stride, self.stride)
        padding = [(self.size // 2, self.size // 2)] * 2
        if self.same:
            padding = jax.lax.padtype_to_pads(sides, kernel.shape[:2], strides, "SAME")
        # On a CPU, XLA's convolution is 100 times slower once a map is smaller than the kernel.
        if hardware.platform() == "cpu" and 1 < self.size >= min(sides) // self.stride:
            return _product_of_patches(jnp.pad(x, [(0, 0), *padding, (0, 0)]), kernel, self.stride)
        return _convolve(x, kernel, strides, padding)


def _product_of_patches(padded: Array, kernel: Array, stride: int) -> Array:
    rows, columns = (side - len(kernel) + 1 for side in padded.shape[1:3])
    taps = np.ndindex(kernel.shape[:2])
    shifted = [padded[:, i : i + rows : stride, j : j + columns : stride] for i, j in taps]
    patches, matrix = jnp.concatenate(shifted, -1), kernel.reshape(-1, kernel.shape[-1])
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], -1)


class DepthwiseConv(nn.Module):
    """Filters each channel of [N, H, W, C] by itself, keeping the shape. `size` is odd."""

    size: int
    kernel_init: Any
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (self.size, self.size, 1, channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        # Multiply-adds are counted on initialisation, which therefore takes the plain path.
        if hardware.platform() != "cpu" or self.is_initializing():
            x, kernel = x.astype(self.dtype), kernel.astype(self.dtype)
            y = _convolve(x, kernel, (1, 1), "SAME", feature_group_count=channels)
            return y + bias.astype(self.dtype)
        return (_sum_of_shifts(x, kernel) + bias).astype(self.dtype)


@jax.checkpoint  # Or the gradient would keep every shifted copy.
def _sum_of_shifts(x: Array, kernel: Array) -> Any:
    """On a CPU, XLA's depthwise convolution is 25 to 200 times slower than this."""
    (_, height, width, _), edge = x.shape, (len(kernel) // 2,) * 2
    padded = jnp.pad(x.astype(jnp.float32), [(0, 0), edge, edge, (0, 0)])
    taps = np.ndindex(kernel.shape[:2])
    return sum(padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in taps)
