"""The one attention: a function, and a module that adds the projections."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.intermediates import expose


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
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key).astype(jnp.float32)
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    if mask is not None:
        weights = jnp.where(mask, weights, 0)
    kept = weights
    if dropout:
        assert dropout_key is not None
        kept = (
            weights * jax.random.bernoulli(dropout_key, 1 - dropout, weights.shape) / (1 - dropout)
        )
    return jnp.einsum("...hqk,...khd->...qhd", kept, value), weights


class Attention(nn.Module):
    """Multi-head attention from `x` [..., Q, D] to `context` [..., K, C], which defaults to `x`.

    Sows its weights [..., heads, Q, K] as `intermediates/weights`.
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
        dropout = self.dropout if train else 0.0
        y, weights = attend(
            to_heads(name="query")(x),
            to_heads(name="key")(context),
            to_heads(name="value")(context),
            mask=mask,
            dropout=dropout,
            dropout_key=self.make_rng("dropout") if dropout else None,
        )
        expose(self, "weights", weights)
        return dense(width, axis=(-2, -1), name="out")(y)
