"""The blocks' linear layer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from vit_jax.layers import int8, low_rank
from vit_jax.runtime import hardware


def product(x: Array, kernel: Array, dimensions: Any, **options: Any) -> Array:
    """`lax.dot_general` of the last axes of `x` and the first of `kernel`.

    A CPU gets plain matrices, or XLA would transpose the output's gradient in memory. A TPU is
    slower that way.
    """
    if hardware.platform() != "cpu":
        return jax.lax.dot_general(x, kernel, dimensions, **options)
    axes = len(dimensions[0][0])
    inputs = math.prod(kernel.shape[:axes])
    y = jax.numpy.dot(x.reshape(-1, inputs), kernel.reshape(inputs, -1), **options)
    return y.reshape(*x.shape[:-axes], *kernel.shape[axes:])


def kernel_init(std: float) -> Any:
    """Xavier's for 0. Otherwise a plain normal, since torch's truncation at +-2 cuts nothing."""
    return nn.initializers.normal(std) if std else nn.initializers.xavier_uniform()


def _promote(x: Array, kernel: Array, bias: Array | None, dtype: Any, **_: Any) -> list[Any]:
    """A CPU keeps the bias in float32: XLA sums a 16-bit gradient with a far slower loop."""
    if bias is not None and hardware.platform() != "cpu":
        return nn.dtypes.promote_dtype(x, kernel, bias, dtype=dtype)
    return [*nn.dtypes.promote_dtype(x, kernel, dtype=dtype), bias]


class Linear(nn.DenseGeneral):
    dot_general: Any = product
    promote_dtype: Any = _promote

    def __call__(self, inputs: Array) -> Array:
        parts = low_rank.parts_of(self.get_variable("params", "kernel"))
        if parts and len(parts.down) == math.prod(inputs.shape[-np.size(self.axis) :]):
            return self._by_parts(inputs.astype(self.dtype), parts).astype(self.dtype)
        return super().__call__(inputs).astype(self.dtype)

    @nn.nowrap
    def _by_parts(self, x: Array, parts: low_rank.Parts) -> Array:
        def times(x: Array, kernel: Array, axes: int) -> Array:
            return product(x, kernel.astype(x.dtype), (int8.inner_axes(x, axes), ((), ())))

        axes, shape = np.size(self.axis), parts.frozen.shape
        narrow = times(x, parts.down.reshape(*shape[:axes], -1), axes)
        change = times(narrow, parts.scale * parts.up.reshape(-1, *shape[axes:]), 1)
        return times(x, parts.frozen, axes) + change + self.get_variable("params", "bias", 0)


class Int8Linear(nn.DenseGeneral):
    """Rounds its input and its float32 kernel to 8 bits, and multiplies the integers."""

    dot_general: Any = lambda x, kernel, axes, **_: int8.product(x, kernel, len(axes[0][0]))
    promote_dtype: Any = lambda *arrays, **_: arrays

    def __call__(self, inputs: Array) -> Array:
        return super().__call__(inputs).astype(self.dtype)


def linear_layers(init_std: float, dtype: Any, in_8_bits: bool) -> Callable[..., nn.Module]:
    kind = Int8Linear if in_8_bits else Linear
    return functools.partial(kind, kernel_init=kernel_init(init_std), dtype=dtype)
