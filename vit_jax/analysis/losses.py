"""A classifier's loss on a sample, as a function of its parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.analysis import probing
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.tasks.common import losses
from vit_jax.tasks.common.pretrained import Pretrained


def summed_loss(net: Pretrained, params: Any, variables: Variables, batch: Batch) -> jax.Array:
    """As in evaluation: no dropout, no smoothing, and BatchNorm's stored statistics."""
    logits = probing.logits(net, {**variables, "params": params}, batch["views"][0])
    targets = losses.as_targets(batch["label"], logits.shape[-1])
    each = losses.LOSSES["sigmoid" if net.multi_label else "softmax"](logits, targets)
    return jnp.where(batch["mask"], each, 0).sum()
