"""MaX-DeepLab's matching and losses, for one image of P pixels, Q slots and G segments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.boxes.matching import one_to_one
from vit_jax.layers.directions import unit
from vit_jax.models.heads.detectors.base import Losses
from vit_jax.models.heads.detectors.detr.masks import finders

_POSITIVES, _TEMPERATURE = 0.75, 0.3


class Slots(NamedTuple):
    """
    Attributes:
      classes: logits [Q, classes + 1]. The last stands for an empty slot.
      masks: logits [P, Q].
      semantic: logits [P, classes].
      features: [P, D], which the masks are made of.
    """

    classes: Array
    masks: Array
    semantic: Array
    features: Array


def image_losses(slots: Slots, truth: Array, labels: Array) -> Losses:
    """`truth` [P, G] is True where a pixel is in a segment. Those in none do not count."""
    real, counted, truth = truth.any(0), truth.any(1), truth.astype(jnp.float32)
    log_classes, log_masks = jax.nn.log_softmax(slots.classes), jax.nn.log_softmax(slots.masks)
    masks = jnp.exp(log_masks) * counted[:, None]
    dice = 2 * truth.T @ masks / (truth.sum(0)[:, None] + masks.sum(0) + 1e-6)
    log_p = log_classes.T[labels]  # [G, Q]
    owners = one_to_one(-jnp.exp(log_p) * dice, real)
    chosen = finders(owners[None], len(labels))[0]
    dice, log_p = (jnp.take_along_axis(x, chosen[:, None], 1)[:, 0] for x in (dice, log_p))
    fixed = jax.lax.stop_gradient  # Each weighs the other's loss.
    found = (fixed(jnp.exp(log_p)) * (1 - dice) - fixed(dice) * log_p).sum(where=real)
    empty = -log_classes[:, -1].sum(where=owners < 0)

    def pixel_mean(log_chances: Array) -> Array:
        """Of the cross-entropy, from the chance [P, G] that each pixel gives each segment."""
        return -(truth * log_chances).sum() / jnp.maximum(counted.sum(), 1)

    features = unit(slots.features)
    likeness = features @ unit(truth.T @ features).T / _TEMPERATURE
    return dict(
        quality_loss=3 * (_POSITIVES * found + (1 - _POSITIVES) * empty) / len(owners),
        mask_id_loss=0.3 * pixel_mean(log_masks[:, chosen]),
        semantic_loss=pixel_mean(jax.nn.log_softmax(slots.semantic)[:, labels]),
        instance_loss=pixel_mean(jax.nn.log_softmax(jnp.where(real, likeness, -1e4))),
    )
