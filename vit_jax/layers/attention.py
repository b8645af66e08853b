"""Attention, for all models: a function, and a module that adds the projections."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.dropout import Noise
from vit_jax.layers.int8 import rounded
from vit_jax.layers.intermediates import expose, is_inspected, show_to_imitate
from vit_jax.layers.kernels.choosing import compute, plain_only
from vit_jax.layers.kernels.plain import Inputs, Limits, compare, masked_softmax, weigh
from vit_jax.layers.linear import linear_layers


def attention_weights(
    query: Array, key: Array, mask: Array | None = None, bias: Array | None = None
) -> Array:
    """softmax(QK^T / sqrt(d)) as [..., heads, Q, K], for the arguments of `attend`."""
    return weigh(query * query.shape[-1] ** -0.5, key, mask, bias)


def attend(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    dropout: float = 0.0,
    dropout_key: Array | None = None,
    lean: bool = False,
) -> Array:
    """softmax(QK^T / sqrt(d)) V as [..., Q, heads, d], with the softmax in float32.

    Args:
      query: [..., Q, heads, d].
      key: [..., K, heads, d].
      value: [..., K, heads, d].
      mask: broadcasts to [..., heads, Q, K]; True where a query may see a key. A query that may
        see nothing gives zeros.
      bias: float32, added to the scores; broadcasts as `mask` does.
      dropout: the share of weights to drop, for each example and head on its own.
      dropout_key: needed if `dropout` is not 0.
      lean: allows a kernel to compute the scores again for the gradient, and not keep them.
    """
    *batch, queries, heads, width = query.shape
    noise = None
    if dropout:
        assert dropout_key is not None
        noise = Noise.of((*batch, heads, queries, key.shape[-3]), dropout, dropout_key)
    return compute(Inputs(query * width**-0.5, key, value, bias), Limits(mask, noise), lean)


class Attention(nn.Module):
    """Multi-head attention from `x` [..., Q, D] to `context` [..., K, C], which defaults to `x`.

    The values come from `values` if that is given, so that positions can go to the keys alone.
    Sows its weights [..., heads, Q, K] as `intermediates/weights`.

    A decoder keeps keys and values in the "cache" collection. With `slot`, those of `context` are
    written there, into a cache as long as the mask, and the queries see the cache. With `once`,
    they are computed by the first call and reused. The first call only creates the cache.

    Attributes:
      inner: the width of all heads together; 0 for that of the output.
      kept: above 0, only so many of the heads are there. Each keeps its width.
      outputs: the width of the output; 0 for that of `x`.
      key_bias: False leaves out the keys' bias alone.
      qk_norm: a LayerNorm over each head's query and key.
      inner_norm: a LayerNorm over all heads, before the last layer.
      rotation: applied to the queries and the keys [..., T, heads, d], after their norms.
      int8: its layers multiply 8-bit integers, and queries, keys and values are rounded to 8 bits.
    """

    heads: int
    qkv_bias: bool = True
    dropout: float = 0.0
    dtype: Any = jnp.float32
    lean: bool = False
    init_std: float = 0.0
    inner: int = 0
    outputs: int = 0
    key_bias: bool = True
    qk_norm: bool = False
    inner_norm: bool = False
    norm_eps: float = 1e-6
    rotation: Callable[[Array], Array] | None = None
    kept: int = 0
    int8: bool = False

    @nn.compact
    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        values: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        slot: Array | int | None = None,
        once: bool = False,
        train: bool = False,
    ) -> Array:
        context = x if context is None else context
        width = self.outputs or x.shape[-1]
        linear = linear_layers(self.init_std, self.dtype, self.int8)
        norm = functools.partial(nn.LayerNorm, self.norm_eps, dtype=self.dtype)
        slots = 0 if mask is None else mask.shape[-1]

        def to_heads(name: str, tokens: Array) -> Array:
            shape = self.kept or self.heads, (self.inner or width) // self.heads
            has_bias = self.qkv_bias and (self.key_bias or name != "key")
            y = linear(shape, use_bias=has_bias, name=name)(tokens)
            if name != "value":
                y = norm(name=f"{name}_norm")(y) if self.qk_norm else y
                y = self.rotation(y) if self.rotation else y
            return rounded(y, (y.ndim - 1,)) if self.int8 else y

        def project(name: str) -> Array:
            tokens = context if name == "key" or values is None else values
            if slot is None and not once:
                return to_heads(name, tokens)
            # Cached as [..., heads, d, K], which the matrix products read without a copy.
            cached: Any = self.get_variable("cache", name)
            if cached is None or not once:
                new = jnp.moveaxis(to_heads(name, tokens), -3, -1)
                cached = new if slot is None else _write(cached, new, slot, slots)
                self.put_variable("cache", name, cached)
            return jnp.moveaxis(cached, -1, -3)

        dropout = self.dropout if train else 0.0
        query = to_heads("query", x)
        shown = self.is_initializing() or is_inspected(self)
        unrestricted = mask is None and bias is None and slot is None and values is None
        has_linear_keys = not (self.qk_norm or self.rotation or self.int8)
        if x.shape[-2] == 1 and unrestricted and has_linear_keys and not (shown or dropout or once):
            y = self._for_one_query(query, context)
        else:
            key, value = project("key"), project("value")
            noise = self.make_rng("dropout") if dropout else None
            options: dict[str, Any] = dict(dropout=dropout, dropout_key=noise, lean=self.lean)
            with plain_only(plain_only.value or self.is_initializing()):
                y = attend(query, key, value, mask=mask, bias=bias, **options)
            if is_inspected(self):
                expose(self, "weights", attention_weights(query, key, mask, bias))
                show_to_imitate(self, "scores", _visible_scores(query, key, mask))
        if self.inner_norm:
            y = norm(reduction_axes=(-2, -1), feature_axes=(-2, -1), name="inner_norm")(y)
        return linear(width, axis=(-2, -1), name="out")(y)

    def _for_one_query(self, query: Array, context: Array) -> Array:
        """The same result with no key or value made: q(Wx) = (qW)x, and sum p(Wx) = W(sum px).

        The keys' bias would move all scores alike, and the values' is added once.
        """
        params = jax.tree.map(lambda x: x.astype(self.dtype), self.variables["params"])
        context, query = context.astype(self.dtype), query[..., 0, :, :] * query.shape[-1] ** -0.5
        probes = jnp.einsum("...hd,chd->...hc", query, params["key"]["kernel"])
        weights = masked_softmax(jnp.einsum("...hc,...kc->...hk", probes, context), None)
        seen = jnp.einsum("...hk,...kc->...hc", weights.astype(self.dtype), context)
        y = jnp.einsum("...hc,chd->...hd", seen, params["value"]["kernel"])
        return (y + params["value"].get("bias", 0))[..., None, :, :]


def _visible_scores(query: Array, key: Array, mask: Array | None) -> tuple[Array, Array]:
    """QK^T / sqrt(d) as float32 [..., heads, Q, K], and where a query may see a key."""
    scores = jnp.float32(compare(query * query.shape[-1] ** -0.5, key))
    return scores, jnp.broadcast_to(True if mask is None else mask, scores.shape)


def _write(cache: Array | None, new: Array, slot: Array | int, slots: int) -> Array:
    if cache is None:
        return jnp.zeros((*new.shape[:-1], slots), new.dtype)
    return jax.lax.dynamic_update_slice_in_dim(cache, new, slot, axis=-1)
