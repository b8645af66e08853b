"""Draws sequences token by token from a model with a cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.trees import Variables

OPEN = -1  # Marks a token that is to be drawn.

# (the cache, the tokens [N] before `index`, `index`) -> logits [N, V], and the new cache.
Step = Callable[[Variables, Array, Any], tuple[Array, Variables]]


def sample(
    step: Step, start: Array, given: Array, keys: Array, temperature: float = 1.0, top_k: int = 0
) -> Array:
    """`given` [N, T], with each `OPEN` token drawn. A row depends only on its own of `keys` [N].

    `start` [N] stands before the first. Called with no cache, `step` must create one. Above 0,
    `top_k` keeps the draw to so many of the likeliest tokens.
    """

    def draw(carry: tuple[Variables, Array], index: Array) -> Any:
        logits, cache = step(*carry, index)
        if 0 < top_k < logits.shape[-1]:
            logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)
        # One number for each row, where `jax.random.categorical` would draw one for each token.
        shares = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, index)))(keys)
        below = jax.nn.softmax(logits / temperature).cumsum(-1)
        drawn = (below <= shares[:, None] * below[:, -1:])[:, :-1].sum(-1)
        chosen = jnp.where(given[:, index] == OPEN, drawn, given[:, index])
        return (cache, chosen), chosen

    return jax.lax.scan(draw, (step({}, start, 0)[1], start), jnp.arange(given.shape[1]))[1].T
