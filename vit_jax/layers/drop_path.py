"""Stochastic depth (Huang et al., 2016)."""

import jax
from jax import Array


def drop_path(branch: Array, rate: float | Array, key: Array) -> Array:
    """Zeroes a residual branch [N, ...] for a share `rate` of the examples, keeping its mean."""
    keep = jax.random.bernoulli(key, 1 - rate, (branch.shape[0],) + (1,) * (branch.ndim - 1))
    return branch * (keep / (1 - rate)).astype(branch.dtype)


def drop_path_rates(last: float, depth: int) -> list[float]:
    """A rate for each block, rising linearly from 0 to `last`."""
    return [last * block / max(depth - 1, 1) for block in range(depth)]
