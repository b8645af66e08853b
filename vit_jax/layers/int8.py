"""Products of 8-bit integers, with the gradients that train a model for them (Prato et al., 2020).

Each token and each output channel has its own range, so a result does not depend on the batch.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.runtime import hardware, internals

# The largest value becomes 127, and a scale has 16 bits, so that its multiples are exact in
# float32. So rounding a second time changes nothing.
_CALIBRATION, _SCALE_BITS = f"absmax,{127.5 / 127}", 15


def quantised(x: Array, shared: Collection[int]) -> Any:
    """As qwix's `qvalue` and `scale`. All values along the axes `shared` have one scale."""
    own = [axis for axis in range(x.ndim) if axis not in shared]
    how = dict(channelwise_axes=own, calibration_method=_CALIBRATION)
    found = _qwix().quantize(jnp.float32(x), jnp.int8, **how)
    return dataclasses.replace(found, scale=jax.lax.reduce_precision(found.scale, 8, _SCALE_BITS))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: Array, shared: tuple[int, ...]) -> Array:
    """To 8 bits, but in its own type. The gradient passes straight through."""
    return _qwix().dequantize(quantised(x, shared)).astype(x.dtype)


rounded.defjvp(lambda shared, inputs, slopes: (rounded(*inputs, shared), slopes[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def product(x: Array, kernel: Array, axes: int) -> Array:
    """In float32, of the last `axes` of `x` and the first of `kernel`."""
    inner = inner_axes(x, axes)
    # cuBLAS refuses integers of some shapes. An export has symbolic sizes, and may run on a GPU.
    if hardware.platform() == "gpu" or not all(isinstance(size, int) for size in x.shape):
        return jnp.tensordot(rounded(jnp.float32(x), inner[0]), rounded(kernel, inner[1]), axes)
    return _qwix().dot_general(*map(quantised, (x, kernel), inner), (inner, ((), ())))


@product.defjvp
def _(axes: int, inputs: tuple[Array, Array], slopes: tuple[Array, Array]) -> tuple[Array, Array]:
    x, kernel = map(rounded, inputs, inner_axes(inputs[0], axes))
    slope = jnp.tensordot(slopes[0], kernel, axes) + jnp.tensordot(x, slopes[1], axes)
    return product(*inputs, axes), jnp.float32(slope)


def inner_axes(x: Array, axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of `x` and of a kernel that their product sums over."""
    return tuple(range(x.ndim - axes, x.ndim)), tuple(range(axes))


@functools.cache
def _qwix() -> Any:
    """Its import takes half a second, which other models are spared."""
    internals.let_nnx_import()
    import qwix

    return qwix
