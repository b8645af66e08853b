"""Computes a convolution of [N, H, W, C] with a kernel [size, size, C / groups, features].

On a CPU, XLA is fast only at one kind: channels last, one group, and a map larger than the kernel.
Others, and its own gradients within a loop, are 25 to 200 times slower. So all are put in that form
or in plain arithmetic. It also convolves only in float32, so bfloat16 goes into matrix products.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.kernels import bilinear
from vit_jax.layers.kernels.choosing import plain_only
from vit_jax.layers.linear import product
from vit_jax.runtime import hardware

Padding = tuple[tuple[int, int], ...]  # Before and after, for the rows and the columns.

_FEWEST_CHANNELS = 32  # Smaller groups are joined, with zeros between them.
_MOST_VALUES = 2**27  # Of all patches together.
_convolve = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def plainly(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    groups = x.shape[-1] // kernel.shape[2]
    return _convolve(x, kernel.astype(x.dtype), [stride] * 2, padding, feature_group_count=groups)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """What `plainly` gives, in the form that is fastest here."""
    if hardware.platform() != "cpu" or plain_only.value:
        return plainly(x, kernel, stride, padding)
    size, _, inputs, features = kernel.shape
    geometry = x.shape[1:3], size, stride, padding
    if inputs == 1 and features == x.shape[-1]:
        return _Depthwise(*geometry)(x.astype(jnp.float32), kernel)
    if inputs < x.shape[-1]:
        return _by_groups(x, kernel, stride, padding)
    kernel = kernel.astype(x.dtype)
    if size == 1 or size >= min(x.shape[1:3]) // stride:
        return _Patches(*geometry).outputs(x, kernel)
    suits_patches = x.dtype == jnp.bfloat16 and inputs >= _FEWEST_CHANNELS
    suits_patches = suits_patches and isinstance(x.size, int) and x.size * size**2 <= _MOST_VALUES
    return (_Patches if suits_patches else _Dense)(*geometry)(x, kernel)


def shifts(x: Array, size: int, stride: int, padding: Padding) -> list[Array]:
    """For each of a window's size^2 places, row by row: what is there in every window."""
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    rows, columns = (side - size + 1 for side in padded.shape[1:3])
    cut = functools.partial(jax.lax.slice, padded, strides=(1, stride, stride, 1))
    batch, channels, taps = x.shape[0], x.shape[3], np.ndindex(size, size)
    return [cut((0, i, j, 0), (batch, i + rows, j + columns, channels)) for i, j in taps]


def _by_groups(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    size, _, inputs, _ = kernel.shape
    groups = x.shape[-1] // inputs
    joined = math.gcd(groups, max(_FEWEST_CHANNELS // inputs, 1))
    pieces, diagonal = groups // joined, np.eye(joined, dtype=np.float32)[:, None, None, :, None]
    blocks = kernel.reshape(size, size, 1, inputs, pieces, joined, -1) * diagonal
    kernels = jnp.unstack(blocks.reshape(size, size, joined * inputs, pieces, -1), axis=3)
    pairs = zip(jnp.split(x, pieces, -1), kernels, strict=True)
    return jnp.concatenate([convolve(*pair, stride, padding) for pair in pairs], -1)


@dataclasses.dataclass(frozen=True)
class _Form:
    sides: tuple[int, ...]
    size: int
    stride: int
    padding: Padding

    def __call__(self: Any, x: Array, kernel: Array) -> Array:
        is_exported = not isinstance(x.shape[0], int)  # And so must not lose its precision.
        return self.outputs(x, kernel) if is_exported else bilinear.apply(self, x, kernel)

    def unread(self) -> list[int]:
        """The padded rows and columns after the last window."""
        pairs = zip(self.sides, self.padding, strict=True)
        return [(side + sum(edges) - self.size) % self.stride for side, edges in pairs]

    def padding_back(self) -> Padding:
        pairs, reach = zip(self.padding, self.unread(), strict=True), self.size - 1
        return tuple((reach - before, reach - after + more) for (before, after), more in pairs)


class _Dense(_Form):
    def outputs(self, inputs: Array, kernel: Array) -> Array:
        return plainly(inputs, kernel, self.stride, self.padding)

    def inputs(self, kernel: Array, outputs: Array) -> Array:
        turned = kernel[::-1, ::-1].swapaxes(2, 3)
        return _convolve(outputs, turned, (1, 1), self.padding_back(), [self.stride] * 2)

    def kernel(self, inputs: Array, outputs: Array) -> Array:
        """A convolution whose channels are the batch."""
        pairs = zip(self.padding, self.unread(), strict=True)
        padding = [(before, after - more) for (before, after), more in pairs]
        # Or XLA would fold the transposes into the convolution, and so make it the slow kind.
        x, y = jax.lax.optimization_barrier((inputs.swapaxes(0, 3), jnp.moveaxis(outputs, 0, 2)))
        found = _convolve(x, y, (1, 1), padding, rhs_dilation=[self.stride] * 2)
        return jnp.moveaxis(jax.lax.optimization_barrier(found), 0, 2)


class _Patches(_Form):
    """A gradient makes the patches anew, so that they need not be kept."""

    def outputs(self, inputs: Array, kernel: Array) -> Array:
        patches = jnp.concatenate(shifts(inputs, self.size, self.stride, self.padding), -1)
        return product(patches, kernel.reshape(-1, kernel.shape[3]), (((3,), (0,)), ((), ())))

    def inputs(self, kernel: Array, outputs: Array) -> Array:
        if self.stride == 1:
            back = dataclasses.replace(self, padding=self.padding_back())
            return back.outputs(outputs, kernel[::-1, ::-1].swapaxes(2, 3))
        like = jax.ShapeDtypeStruct((len(outputs), *self.sides, kernel.shape[2]), outputs.dtype)
        return jax.linear_transpose(lambda x: self.outputs(x, kernel), like)(outputs)[0]

    def kernel(self, inputs: Array, outputs: Array) -> Array:
        shape = self.size, self.size, inputs.shape[3], outputs.shape[3]
        again, like = (
            jax.lax.optimization_barrier((inputs, outputs)),
            jnp.zeros(shape, inputs.dtype),
        )
        return jax.vjp(lambda kernel: self.outputs(again[0], kernel), like)[1](again[1])[0]


class _Depthwise(_Form):
    def outputs(self, inputs: Array, kernel: Array) -> Any:
        shifted = shifts(inputs, self.size, self.stride, self.padding)
        return sum(a * b for a, b in zip(shifted, kernel.reshape(len(shifted), -1), strict=True))

    def inputs(self, kernel: Array, outputs: Array) -> Array:
        if self.stride == 1:
            back = dataclasses.replace(self, padding=self.padding_back())
            return back.outputs(outputs, kernel[::-1, ::-1])
        like = jax.ShapeDtypeStruct((len(outputs), *self.sides, outputs.shape[3]), outputs.dtype)
        return jax.linear_transpose(lambda x: self.outputs(x, kernel), like)(outputs)[0]

    def kernel(self, inputs: Array, outputs: Array) -> Array:
        """Images are first added up as they are multiplied, which is faster than any reduction."""
        parts = math.gcd(len(inputs), 4)
        shifted = shifts(inputs, self.size, self.stride, self.padding)
        sums = [sum(jnp.split(x * outputs, parts)) for x in shifted]
        return jnp.stack(sums).sum((1, 2, 3)).reshape(self.size, self.size, 1, -1)
