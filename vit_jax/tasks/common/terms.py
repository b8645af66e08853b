"""Losses that several tasks share, beyond a classifier's."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.tokens import PAD
from vit_jax.core.trees import Variables
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss


def as_loss(terms: Mapping[str, Array], collections: Variables) -> Loss:
    """From each term's value [N] for each example. The terms are logged too."""
    means, each = {name: Mean(x.sum(), len(x)) for name, x in terms.items()}, sum(terms.values())
    return Loss(jnp.sum(each), jnp.size(each), means, collections)


def token_losses(logits: Array, labels: Array, smoothing: float) -> Array:
    """Cross-entropy [N, T], zero at padding; `smoothing` is spread over the whole vocabulary."""
    # Written without a one-hot target, which would be as large as the logits.
    right = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    expected = (1 - smoothing) * right + smoothing * logits.mean(-1)
    return jnp.where(labels != PAD, jax.nn.logsumexp(logits, -1) - expected, 0)


def divergences(student: Array, teacher: Array, temperature: float) -> Array:
    """KL from the teacher's odds over the last axis, scaled so that any temperature pulls alike."""
    logs = (jax.nn.log_softmax(jnp.float32(x) / temperature) for x in (student, teacher))
    return temperature**2 * jnp.asarray(optax.losses.kl_divergence_with_log_targets(*logs))
