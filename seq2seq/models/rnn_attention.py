"""How a recurrent decoder looks at the source: a score for each position, and a span."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.layers.kernels.plain import masked_softmax

SCORES = ("none", "additive", "dot", "general", "qkv", "location")
SPANS = ("global", "local_monotonic", "local_predictive", "hard")


class Memory(NamedTuple):
    """The source: `keys` and `values` [N, S, H], `mask` [N, S], `summary` [N, H]."""

    keys: Array
    values: Array
    mask: Array
    summary: Array


class Remember(nn.Module):
    """Encoder states [N, S, H], their mask and their summary -> the `Memory` that `score` reads."""

    score: str
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, states: Array, mask: Array, summary: Array) -> Memory:
        dense = functools.partial(nn.Dense, states.shape[-1], use_bias=False, dtype=self.dtype)
        has_keys = self.score in ("additive", "general", "qkv")
        keys = dense(name="key")(states) if has_keys else states
        values = dense(name="value")(states) if self.score == "qkv" else states
        return Memory(keys, values, mask, summary)


class SourceAttention(nn.Module):
    """Gives the context [N, K, H] and the weights [N, K, S], for K hypotheses a sentence.

    With a decoder state h, a target embedding y and an encoder state s, the scores are
      additive: v . tanh(W h + U s)     (Bahdanau et al., 2015)
      dot:      h . s                   (Luong et al., 2015)
      general:  h . W s                 (the same)
      qkv:      Q h . K s / sqrt(H), over the values V s
      location: W [h; y] + b, one output for each source position

    Attributes:
      span: "global"; Luong's "local_monotonic" and "local_predictive", within `window` positions
        of a centre; or "hard", which takes one position and passes the softmax's gradient through.
    """

    score: str
    span: str
    window: int
    max_positions: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, state: Array, embedded: Array, memory: Memory, index: Array | int, train: bool
    ) -> tuple[Array, Array]:
        scores = self._scores(state, embedded, memory.keys).astype(jnp.float32)
        weights = self._weights(scores, state, memory.mask[:, None], index, train)
        context = jnp.einsum("nks,nsh->nkh", weights.astype(self.dtype), memory.values)
        return context, weights

    def _scores(self, state: Array, embedded: Array, keys: Array) -> Array:
        _, length, hidden = keys.shape
        if self.score == "location":
            if length > self.max_positions:
                raise UserError(f"{length} tokens exceed max_positions ({self.max_positions}).")
            layer = nn.Dense(self.max_positions, dtype=self.dtype, name="location")
            return layer(jnp.concatenate([state, embedded], -1))[..., :length]
        if self.score == "additive":
            query = self._linear(hidden, "query")(state)
            return self._linear(1, "energy")(jnp.tanh(query[:, :, None] + keys[:, None]))[..., 0]
        if self.score == "qkv":
            state = self._linear(hidden, "query")(state) * hidden**-0.5
        return jnp.einsum("nkh,nsh->nks", state.astype(self.dtype), keys)

    def _weights(
        self, scores: Array, state: Array, mask: Array, index: Array | int, train: bool
    ) -> Array:
        if self.span == "global":
            return masked_softmax(scores, mask)
        if self.span == "hard":
            soft = masked_softmax(scores, mask)
            if train:  # Draws the position from `soft`.
                scores += jax.random.gumbel(self.make_rng("dropout"), scores.shape)
            chosen = jax.nn.one_hot(jnp.where(mask, scores, -jnp.inf).argmax(-1), scores.shape[-1])
            return chosen + (soft - jax.lax.stop_gradient(soft))

        positions, length = jnp.arange(scores.shape[-1]), mask.sum(-1, keepdims=True)
        if self.span == "local_monotonic":
            distance = positions - jnp.minimum(index, length - 1)
            return masked_softmax(scores, mask & (abs(distance) <= self.window))
        inner = jnp.tanh(self._linear(state.shape[-1], "centre_hidden")(state))
        distance = positions - length * nn.sigmoid(jnp.float32(self._linear(1, "centre")(inner)))
        gaussian = jnp.exp(-(distance**2) / (2 * (self.window / 2) ** 2))
        return masked_softmax(scores, mask & (abs(distance) <= self.window)) * gaussian

    @nn.nowrap
    def _linear(self, features: int, name: str) -> nn.Dense:
        return nn.Dense(features, use_bias=False, dtype=self.dtype, name=name)
