"""The layers that several detectors are made of."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.convolution import Conv
from vit_jax.layers.linear import Linear, kernel_init
from vit_jax.runtime.meshes import keep_rows_in_place

RARE = -math.log(99)  # A bias with which each class starts at a chance of 1%.


def group_norm(x: Array, name: str, groups: int = 0) -> Array:
    """By default in 32 groups, or in fewer so that each has four channels."""
    groups = groups or math.gcd(32, max(x.shape[-1] // 4, 1), x.shape[-1])
    return nn.GroupNorm(groups, epsilon=1e-5, dtype=x.dtype, name=name)(x)


def convolved(x: Array, width: int, size: int, name: str, stride: int = 1) -> Array:
    """A convolution with a bias, which starts by keeping the size of the values."""
    std = (size * size * x.shape[-1]) ** -0.5
    return Conv(width, size, stride, dtype=x.dtype, use_bias=True, init_std=std, name=name)(x)


def last_layer(outputs: int, name: str, std: float = 0.01, bias: Any = 0.0) -> nn.Module:
    """In float32, since bfloat16 cannot tell the pixels of a large image apart."""
    starts: Any = dict(kernel_init=nn.initializers.normal(std))
    starts["bias_init"] = nn.initializers.constant(jnp.asarray(bias))
    return Linear(outputs, dtype=jnp.float32, name=name, **starts)


class Tower(nn.Module):
    """`depth` times a convolution, GroupNorm and ReLU, on [N, h, w, C]."""

    width: int
    depth: int
    size: int = 3

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for n in range(self.depth):
            x = Conv(self.width, self.size, dtype=x.dtype, init_std=0.01, name=f"conv_{n}")(x)
            x = keep_rows_in_place(nn.relu(group_norm(x, f"norm_{n}")))
        return x


class FeaturePyramid(nn.Module):
    """Lin et al. (2017): each map gains what the coarser ones know, and `more` levels follow."""

    width: int
    more: int = 0

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        sums = [convolved(x, self.width, 1, f"lateral_{n}") for n, x in enumerate(maps)]
        for n in reversed(range(len(sums) - 1)):
            rows, columns = sums[n].shape[1:3]
            sums[n] += sums[n + 1].repeat(2, 1).repeat(2, 2)[:, :rows, :columns]
        levels = [convolved(x, self.width, 3, f"level_{n}") for n, x in enumerate(sums)]
        for n in range(len(maps), len(maps) + self.more):
            levels.append(convolved(levels[-1], self.width, 3, f"level_{n}", stride=2))
        return [keep_rows_in_place(x) for x in levels]


class BoxLayers(nn.Module):
    """Tokens [..., D] -> [..., 4], through two hidden layers. It starts near `start`."""

    start: Sequence[float] = (0, 0, 0, 0)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for n in range(2):
            x = nn.relu(dense(x, x.shape[-1], f"layer_{n}"))
        return last_layer(4, "layer_2", 1e-3, self.start)(x)


def dense(x: Array, width: Any, name: str, **more: Any) -> Array:
    return Linear(width, kernel_init=kernel_init(0), dtype=x.dtype, name=name, **more)(x)


def layer_norm(x: Array, name: str) -> Array:
    return nn.LayerNorm(1e-5, dtype=x.dtype, name=name)(x)


def enlarged(x: Array, size: Sequence[int]) -> Array:
    """[..., h, w, C] -> [..., *size, C], each cell from its nearest."""
    for axis, side in zip((-3, -2), size, strict=True):
        old = x.shape[axis]  # The gradient of a gather is slow.
        x = (
            x.take(np.arange(side) * old // side, axis)
            if side % old
            else x.repeat(side // old, axis)
        )
    return x
