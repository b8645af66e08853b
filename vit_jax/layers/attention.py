"""The one attention: a function, and a module that adds the projections."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.dropout import drop
from vit_jax.layers.intermediates import expose


def masked_softmax(scores: Array, mask: Array | None) -> Array:
    """In float32, over the last axis. Where `mask` is False the weight is zero, even for a row."""
    scores = scores.astype(jnp.float32)
    if mask is None:
        return jax.nn.softmax(scores)
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min)), 0)


def attend(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    dropout: float = 0.0,
    dropout_key: Array | None = None,
) -> tuple[Array, Array]:
    """softmax(QK^T / sqrt(d)) V, with the softmax in float32.

    Args:
      query: [..., Q, heads, d].
      key: [..., K, heads, d].
      value: [..., K, heads, d].
      mask: broadcasts to [..., heads, Q, K]; True where a query may see a key. A query that may
        see nothing gives zeros.
      dropout: the share of weights to drop, for each example and head on its own.
      dropout_key: needed if `dropout` is not 0.

    Returns:
      The output [..., Q, heads, d], and the weights before dropout [..., heads, Q, K].
    """
    query = query * query.shape[-1] ** -0.5
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key)
    kept = weights = masked_softmax(scores, mask).astype(value.dtype)
    if dropout:
        assert dropout_key is not None
        kept = drop(weights, dropout, dropout_key)
    return jnp.einsum("...hqk,...khd->...qhd", kept, value), weights


class Attention(nn.Module):
    """Multi-head attention from `x` [..., Q, D] to `context` [..., K, C], which defaults to `x`.

    Sows its weights [..., heads, Q, K] as `intermediates/weights`.

    A decoder keeps keys and values in the "cache" collection. With `slot`, those of `context` are
    written there, into a cache as long as the mask, and the queries see the cache. With `once`,
    they are computed by the first call and reused. The first call only creates the cache.
    """

    heads: int
    qkv_bias: bool = True
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        mask: Array | None = None,
        slot: Array | int | None = None,
        once: bool = False,
        train: bool = False,
    ) -> Array:
        context = x if context is None else context
        width = x.shape[-1]
        dense = functools.partial(
            nn.DenseGeneral, kernel_init=nn.initializers.xavier_uniform(), dtype=self.dtype
        )
        to_heads = functools.partial(
            dense, (self.heads, width // self.heads), use_bias=self.qkv_bias
        )
        slots = 0 if mask is None else mask.shape[-1]

        def project(name: str) -> Array:
            if slot is None and not once:
                return to_heads(name=name)(context)
            # Cached as [..., heads, d, K], which the matrix products read without a copy.
            cached: Any = self.get_variable("cache", name)
            if cached is None or not once:
                new = jnp.moveaxis(to_heads(name=name)(context), -3, -1)
                cached = new if slot is None else _write(cached, new, slot, slots)
                self.put_variable("cache", name, cached)
            return jnp.moveaxis(cached, -1, -3)

        dropout = self.dropout if train else 0.0
        y, weights = attend(
            to_heads(name="query")(x),
            project("key"),
            project("value"),
            mask=mask,
            dropout=dropout,
            dropout_key=self.make_rng("dropout") if dropout else None,
        )
        expose(self, "weights", weights)
        return dense(width, axis=(-2, -1), name="out")(y)


def _write(cache: Array | None, new: Array, slot: Array | int, slots: int) -> Array:
    if cache is None:
        return jnp.zeros((*new.shape[:-1], slots), new.dtype)
    return jax.lax.dynamic_update_slice_in_dim(cache, new, slot, axis=-1)
