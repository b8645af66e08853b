"""The blocks' linear layer."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from vit_jax import hardware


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


Linear = functools.partial(
    nn.DenseGeneral, kernel_init=nn.initializers.xavier_uniform(), dot_general=product
)
