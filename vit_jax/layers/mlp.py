"""The Transformer's feed-forward network."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.dropout import dropout
from vit_jax.layers.linear import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


class Mlp(nn.Module):
    """[..., D] -> [..., hidden] -> [..., D]."""

    hidden: int
    activation: str = "gelu_tanh"
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        dense = functools.partial(Linear, dtype=self.dtype)
        y = ACTIVATIONS[self.activation](dense(self.hidden, name="up")(x))
        y = dropout(self, y, self.dropout, train)
        return dense(x.shape[-1], name="down")(y)
