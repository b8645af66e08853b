"""The losses that several detectors share, each for one image."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.layers.boxes.geometry import generalised_iou
from vit_jax.layers.boxes.matching import IGNORED, NONE


def focal(logits: Array, is_true: Any) -> Array:
    """Lin et al. (2017), for each element, with alpha 0.25 and gamma 2."""
    signed = jnp.where(is_true, logits, -logits)
    weights = jnp.where(is_true, 0.25, 0.75) * jnp.square(jax.nn.sigmoid(-signed))
    return weights * jax.nn.softplus(-signed)


def labels_of(owners: Array, labels: Array, background: int = NONE) -> Array:
    """[P]: the class of each prediction's object."""
    return jnp.where(owners >= 0, labels[owners], background)


def focal_sum(logits: Array, owners: Array, labels: Array) -> Array:
    """Over `logits` [P, classes], without the predictions that are `IGNORED`."""
    is_true = labels_of(owners, labels)[:, None] == jnp.arange(logits.shape[-1])
    return focal(logits, is_true).sum(where=(owners != IGNORED)[:, None])


def overlap_sum(boxes: Array, owners: Array, objects: Array, weights: Any = 1) -> Array:
    """One less the generalised IoU, over the `boxes` [P, 4] that have an object."""
    return (weights * (1 - generalised_iou(boxes, objects[owners]))).sum(where=owners >= 0)


def smooth_sum(errors: Array, counted: Array) -> Array:
    """The L1 of the `errors` [P, K] that are `counted` [P]. Below 1/9 it is a square."""
    return 9 * optax.huber_loss(errors, delta=1 / 9).sum(where=counted[:, None])


def mask_terms(logits: Array, wanted: Array) -> tuple[Array, Array]:
    """[R] each, for `logits` and `wanted` [R, H, W]: the mean focal loss, and the dice loss."""
    chances = jax.nn.sigmoid(logits)
    shared, both = (chances * wanted).sum((1, 2)), (chances + wanted).sum((1, 2))
    return focal(logits, wanted).mean((1, 2)), 1 - (2 * shared + 1) / (both + 1)
