"""The equations of attention, which every kernel must equal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.dropout import Noise


class Inputs(NamedTuple):
    """What has a gradient.

    Attributes:
      query: [..., Q, heads, d], already divided by sqrt(d).
      key, value: [..., K, heads, d].
      bias: broadcasts to the scores, [..., heads, Q, K].
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None = None


class Limits(NamedTuple):
    """Which weights are zero. Their arrays broadcast to the scores."""

    mask: Array | None = None
    noise: Noise | None = None


Kernel = Callable[[Inputs, Limits], Array]


def masked_softmax(scores: Array, mask: Array | None) -> Array:
    """In float32, over the last axis. Where `mask` is False the weight is zero, even for a row."""
    scores = scores.astype(jnp.float32)
    if mask is None:
        return jax.nn.softmax(scores)
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min)), 0)


def compare(query: Array, key: Array) -> Array:
    """The scores [..., heads, Q, K]."""
    return jnp.einsum("...qhd,...khd->...hqk", query, key)


def weigh(query: Array, key: Array, mask: Array | None, bias: Array | None) -> Array:
    """[..., heads, Q, K]."""
    scores = compare(query, key)
    return masked_softmax(scores if bias is None else scores + bias, mask).astype(query.dtype)


def plain(inputs: Inputs, limits: Limits) -> Array:
    """[..., Q, heads, d]."""
    weights = weigh(inputs.query, inputs.key, limits.mask, inputs.bias)
    if limits.noise:
        weights = limits.noise.drop(weights)
    return jnp.einsum("...hqk,...khd->...qhd", weights, inputs.value)


def pad_axis(x: Array, axis: int, length: int) -> Array:
    """With zeros at its end."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return jnp.pad(x, widths)


def zero_blind_rows(output: Array, mask: Array | None) -> Array:
    """Zeroes `output` [N, Q, heads, d] where a query sees no key, and a kernel gives garbage."""
    return (
        output if mask is None else jnp.where(mask.any(-1, keepdims=True).swapaxes(1, 2), output, 0)
    )
