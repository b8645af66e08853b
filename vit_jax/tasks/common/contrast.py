"""Losses that tell each row's partner from all other rows of the global batch.

The scores are computed for a few rows at a time, and again for the gradient. So memory grows with
the batch, and not with its square.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.runtime.meshes import BATCH_AXES
from vit_jax.training.optim.gradients import as_parts

ROWS_AT_ONCE = 512  # On each device.


def softmax_sums(queries: Array, keys: Array) -> tuple[Array, Array]:
    """Of [N, D] each: the sum of the cross-entropies, and how many score their partner highest."""
    return _by_rows(optax.softmax_cross_entropy_with_integer_labels, queries, keys)


def sigmoid_sums(queries: Array, keys: Array, bias: Array) -> tuple[Array, Array]:
    """The same, where each of the N x N pairs is a yes or no."""

    def losses(scores: Array, partners: Array) -> Array:
        signs = jnp.where(partners[:, None] == jnp.arange(len(keys)), 1, -1)
        return -jax.nn.log_sigmoid(signs * (scores + bias)).sum(1)

    return _by_rows(losses, queries, keys)


def _by_rows(losses: Callable[..., Array], queries: Array, keys: Array) -> tuple[Array, Array]:
    def of_rows(part: tuple[Array, Array]) -> tuple[Array, Array]:
        scores = jnp.dot(part[0], keys.T, precision="highest")
        return losses(scores, part[1]).sum(), (scores.argmax(1) == part[1]).sum()

    sizes = jax.sharding.get_abstract_mesh().shape
    own = len(queries) // (sizes.get(BATCH_AXES[0], 1) * sizes.get(BATCH_AXES[1], 1)) or 1
    parts = next(n for n in range(-(-own // ROWS_AT_ONCE), own + 1) if own % n == 0)
    rows = queries, jnp.arange(len(queries))
    if parts == 1:
        return of_rows(rows)
    totals, right = jax.lax.map(jax.checkpoint(of_rows), as_parts(rows, parts))
    return totals.sum(), right.sum()
