"""Vectors of which only the direction counts."""

import jax
import jax.numpy as jnp
from jax import Array


def unit(x: Array) -> Array:
    """[..., D] in float32, at length 1. The floor keeps the gradient of a collapse finite."""
    x = jnp.float32(x)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
