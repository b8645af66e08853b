"""A classifier's targets and losses. Labels are indices [N], or else flags [N, classes]."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.weights.description import Description

# (logits [N, classes], targets [N, classes]) -> losses [N].
LOSSES: dict[str, Callable[[Array, Array], Any]] = {
    "softmax": optax.softmax_cross_entropy,
    "sigmoid": lambda logits, targets: optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1),
}


def as_row(label: Any, model: Description) -> Any:
    """An example's label as a batch holds it: for a multi-label model, a flag for each class."""
    if not model.multi_label:
        return label
    flags = np.zeros(model.num_classes, bool)
    flags[label] = True
    return flags


def as_targets(labels: Array, classes: int, smoothing: float = 0) -> Array:
    """[N, classes]. Smoothing spreads over all classes, or over a flag's yes and no."""
    if labels.ndim == 2:
        return (1 - smoothing) * labels.astype(jnp.float32) + smoothing / 2
    return jnp.asarray(optax.smooth_labels(jax.nn.one_hot(labels, classes), smoothing))


def top_is_right(logits: Array, labels: Array) -> Array:
    """[N]: whether the highest logit is that of a label."""
    top = logits.argmax(-1)
    return top == labels if labels.ndim == 1 else jnp.take_along_axis(labels, top[:, None], 1)[:, 0]


def top_metric(multi_label: bool) -> str:
    """What the mean of `top_is_right` is called."""
    return "precision_at_1" if multi_label else "accuracy"
