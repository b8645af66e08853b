"""Convolutions on [N, H, W, C], and the layers that usually go with them."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.embeddings import check_images
from vit_jax.layers.kernels.convolving import Padding, convolve, plainly, shifts
from vit_jax.layers.linear import Linear
from vit_jax.layers.mlp import activate
from vit_jax.runtime import hardware


def batch_norm(train: bool, dtype: Any, eps: float = 1e-5) -> Callable[..., nn.Module]:
    """Call it with a `name`. Under `jit`, the statistics are those of the global batch."""
    return partial(nn.BatchNorm, not train, momentum=0.9, epsilon=eps, dtype=dtype)


class Conv(nn.Module):
    """[N, H, W, C] -> [N, H / stride, W / stride, features], rounded up.

    Attributes:
      same: pad as TensorFlow's "SAME", which at stride 2 is uneven, and not evenly, as PyTorch.
      deviation: if given, each filter is centred and divided by this function of its variance.
        That is weight standardisation (Qiao et al., 2019).
      groups: the channels fall into so many groups, which do not meet.
      init_std: of the kernel; 0 for He's.
      spectral: the kernel is divided by its largest singular value (Miyato et al., 2018).
    """

    features: int
    size: int
    stride: int = 1
    same: bool = False
    deviation: Callable[[Array], Array] | None = None
    dtype: Any = jnp.float32
    groups: int = 1
    use_bias: bool = False
    init_std: float = 0.0
    spectral: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        check_images(x)
        init = nn.initializers.variance_scaling(2.0 * self.groups, "fan_out", "normal")
        init = nn.initializers.normal(self.init_std) if self.init_std else init
        shape = self.size, self.size, x.shape[-1] // self.groups, self.features
        kernel = self.param("kernel", init, shape)
        if self.deviation:
            kernel = (kernel - kernel.mean((0, 1, 2))) / self.deviation(kernel.var((0, 1, 2)))
        if self.spectral:
            kernel /= _largest_singular_value(kernel.reshape(-1, self.features))
        # Multiply-adds are counted on initialisation, which therefore takes the plain path.
        compute = plainly if self.is_initializing() else convolve
        y = compute(x.astype(self.dtype), kernel, self.stride, self._padding(x.shape[1:3]))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.astype(self.dtype)

    def _padding(self, sides: tuple[int, ...]) -> Padding:
        if self.same:
            return tuple(jax.lax.padtype_to_pads(sides, [self.size] * 2, [self.stride] * 2, "SAME"))
        return ((self.size // 2, (self.size - 1) // 2),) * 2


def _largest_singular_value(matrix: Array) -> Array:
    """By squaring its Gram matrix, so that no vector need be carried from step to step."""
    power = jax.lax.stop_gradient(matrix.T @ matrix)
    for _ in range(5):
        power /= jnp.trace(power)
        power @= power
    vector = power[jnp.diagonal(power).argmax()]
    return jnp.linalg.norm(matrix @ vector) / jnp.linalg.norm(vector)


def plain_conv(
    x: Array, features: int, name: str, size: int = 3, gain: float = 1.0, **fields: Any
) -> Array:
    """With a bias, for a stack without norms. At a `gain` of 1 it keeps the variance."""
    std = gain * (size**2 * x.shape[-1]) ** -0.5
    return Conv(
        features, size, use_bias=True, init_std=std, name=name, **{"dtype": x.dtype, **fields}
    )(x)


def residual_convs(x: Array, count: int, name: str, size: int = 3) -> Array:
    """So many units of two convolutions without a norm, as in EDSR (Lim et al., 2017)."""
    for n in range(count):
        y = nn.relu(plain_conv(x, x.shape[-1], f"{name}_{n}_first", size))
        x += plain_conv(y, x.shape[-1], f"{name}_{n}_second", size, gain=0.3)
    return x


def depthwise(x: Array, size: int, name: str, **fields: Any) -> Array:
    """Filters each channel by itself. `fields` are those of `Conv`; by default it has a bias."""
    fields = {"use_bias": True, "dtype": x.dtype, **fields}
    return Conv(x.shape[-1], size, groups=x.shape[-1], name=name, **fields)(x)


def max_pool(x: Array) -> Array:
    """3x3 at stride 2, as after a ResNet's first convolution."""
    if hardware.platform() != "cpu":
        return nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
    # XLA's own windows are five times as slow there.
    edged = jnp.pad(
        x.astype(jnp.float32), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf
    )
    return reduce(jnp.maximum, shifts(edged, 3, 2, ((0, 0), (0, 0)))).astype(x.dtype)


def halve(x: Array) -> Array:
    """The mean of each 2x2 cells. An odd side's last row or column stands for itself."""
    x = jnp.pad(x, [(0, 0), *((0, side % 2) for side in x.shape[1:3]), (0, 0)], "edge")
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that sees the whole map (Hu et al., 2018)."""

    hidden: int
    activation: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = Linear(max(self.hidden, 1), dtype=x.dtype, name="reduce")(x.mean((1, 2)))
        y = Linear(x.shape[-1], dtype=x.dtype, name="expand")(activate(self.activation, y))
        return x * nn.sigmoid(y)[:, None, None]
