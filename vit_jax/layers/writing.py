"""A Transformer's decoder under beam search, and one that writes about any tokens.

The hypotheses of a text are tokens side by side. They share one cache, in which each sees its own
ancestors, so that a step copies neither the cache nor the context.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.block import Visibility
from vit_jax.layers.dropout import dropout
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.tokens import TokenEmbeddings, sinusoids


def start_search(module: Any, context: Array, mask: Array | None, beam: int, length: int) -> None:
    """Fills the cache of a `module` whose method `step` calls `next_visibility`."""
    ancestors = jnp.zeros((context.shape[0], beam, length * beam), bool)
    module.put_variable("cache", "source", (context, mask))
    module.put_variable("cache", "ancestors", ancestors)
    zeros = jnp.zeros((context.shape[0], beam), jnp.int32)
    module.step(zeros, zeros, 0)  # Creates the layers' caches.
    module.put_variable("cache", "ancestors", ancestors)


def next_visibility(module: Any, parents: Array, index: Array | int) -> tuple[Visibility, int]:
    """For the tokens at `index` that follow the hypotheses `parents`; and the cache's length."""
    ancestors = module.get_variable("cache", "ancestors")
    _, beam, slots = ancestors.shape
    itself = jnp.arange(slots) == index * beam + jnp.arange(beam)[:, None]
    ancestors = jnp.take_along_axis(ancestors, parents[..., None], axis=1) | itself
    module.put_variable("cache", "ancestors", ancestors)
    context, mask = module.get_variable("cache", "source")
    return Visibility(ancestors[:, None], context, mask, slot=index * beam), slots // beam


class Writer(nn.Module):
    """Ids [N, T] and a context [N, S, C] -> float32 logits [N, T, vocabulary] for each next token.

    Attributes:
      block: the fields of its blocks.
    """

    vocabulary: int
    width: int
    depth: int
    block: Mapping[str, Any]

    def setup(self) -> None:
        self.embedding = TokenEmbeddings(self.vocabulary, self.width, True, self.block["dtype"])
        self.decoder = Encoder(self.depth, self.block)
        self.norm = nn.LayerNorm(dtype=self.block["dtype"])

    def __call__(self, ids: Array, context: Array, train: bool = False) -> Array:
        visibility = Visibility(jnp.tri(ids.shape[1], dtype=bool), context)
        return self._logits(ids, self._positions(ids.shape[1]), visibility, train)

    def start(self, context: Array, beam: int, length: int) -> None:
        start_search(self, context, None, beam, length)

    def step(self, tokens: Array, parents: Array, index: Array | int) -> Array:
        visibility, length = next_visibility(self, parents, index)
        return self._logits(tokens, self._positions(length)[index], visibility, False)

    def _logits(self, ids: Array, positions: Array, visibility: Visibility, train: bool) -> Array:
        x = (self.embedding.read_target(ids) + positions).astype(self.block["dtype"])
        x = self.decoder(dropout(self, x, self.block["dropout"], train), visibility, train=train)
        return self.embedding.logits(self.norm(x), train)

    def _positions(self, length: int) -> Array:
        return jnp.asarray(sinusoids(length, self.width, interleaved=True))
