"""Faster forms for short sequences with no mask and no dropout. They keep the scores.

Each takes a scaled query [..., Q, heads, d], and a key and a value [..., K, heads, d].
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array


def normalised_last(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    """Divides the output by the softmax's denominator, and not the many more weights."""
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key).astype(jnp.float32)
    scores = scores if bias is None else scores + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    sums = jnp.einsum("...hqk,...khd->...hqd", weights.astype(value.dtype), value)
    return (sums / weights.sum(-1, keepdims=True)).astype(value.dtype).swapaxes(-2, -3)


def summed_by_product(query: Array, key: Array, value: Array, lean: bool) -> Array:
    """A row of ones below the values makes the matrix unit add up the softmax's denominator.

    That spares a pass over the scores. Tokens go last, which is how a TPU lays them out.
    """
    query, key, value = (jnp.moveaxis(each, -3, -1) for each in (query, key, value))
    score = functools.partial(jnp.einsum, "...hdq,...hdk->...hkq")
    highest = jax.lax.stop_gradient(score(query, key).max(-2, keepdims=True))

    def weigh(query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        # Makes the compiler store the scores' gradient, and not derive it for query and key each.
        scores = jax.lax.optimization_barrier(score(query, key))
        weights = jnp.exp(scores.astype(jnp.float32) - highest).astype(value.dtype)
        value = jnp.pad(value, [(0, 0)] * (value.ndim - 2) + [(0, 1), (0, 0)], constant_values=1)
        sums = jnp.einsum("...hdk,...hkq->...hdq", value, weights)
        return sums[..., :-1, :], sums[..., -1:, :]

    numerator, denominator = (jax.checkpoint(weigh) if lean else weigh)(query, key, value)
    output = numerator.astype(jnp.float32) / denominator
    return jnp.moveaxis(output.astype(value.dtype), -1, -3)
