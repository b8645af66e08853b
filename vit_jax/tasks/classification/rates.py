"""Derives the optimizer's open fields from the weights that a run starts with."""

import math

import numpy as np
from ml_collections import ConfigDict

from vit_jax.core.log import log
from vit_jax.layers.roles import Roles
from vit_jax.training.config import set_unset
from vit_jax.training.optim.layer_decay import count_blocks
from vit_jax.weights.description import Arrays

_SGD = ("sgd", "nesterov")
_SGD_RATE, _SGD_BATCH = 0.03, 512  # Google's fine-tuning recipe.
_SCRATCH_RATE, _SCRATCH_BATCH = 1e-3, 256

# Adam moves every weight by about the rate, and checkpoints differ fifteenfold in the size of their
# weights. So the rate is a share of that size: this one, for a ViT-S in a short run of batch 16.
_SHARE, _PARAMETERS, _BATCH, _STEPS = 2e-3, 22e6, 16, 200
_MOST_SHARE = 0.03
_USUAL_ERROR = 0.06  # Of a probe.
_LEAST_FACTOR, _MOST_FACTOR = 0.5, 2.5
_LOWEST_LAYER = 0.05  # Its rate over the head's.
_STEEPEST_DECAY = 0.7
_NEW_HEAD_SCALE = 10.0
_FAR_TOO_HIGH = 30


def derive(config: ConfigDict, weights: Arrays, roles: Roles) -> None:
    """Fills in `base_lr`, `layer_decay` and `head_lr_scale`. From scratch `weights` is empty."""
    params = {k.removeprefix("params/"): v for k, v in weights.items() if k.startswith("params/")}
    body = {name: array for name, array in params.items() if not roles.in_head(name)}
    if config.optimizer in _SGD:
        rate = _SGD_RATE * math.sqrt(config.batch / _SGD_BATCH)
        set_unset(config, base_lr=rate, layer_decay=1.0, head_lr_scale=_NEW_HEAD_SCALE)
    elif not body:
        rate = _SCRATCH_RATE * math.sqrt(config.batch / _SCRATCH_BATCH)
        set_unset(config, base_lr=rate, layer_decay=1.0, head_lr_scale=1.0)
    elif None in (config.base_lr, config.layer_decay, config.head_lr_scale):
        _suit(config, body, roles)


def _suit(config: ConfigDict, body: Arrays, roles: Roles) -> None:
    size, parameters = typical_size(body), sum(array.size for array in body.values())
    rate = relative_rate(parameters, config.batch, config.total_steps)
    rate *= 1 if config.optimizer == "lamb" else size  # LAMB's rate is relative already.
    if config.base_lr and config.base_lr > _FAR_TOO_HIGH * rate:
        log.warning(
            f"base_lr is {config.base_lr:g}, and {config.optimizer} suits these weights at about "
            f"{rate:.1g}. If that is a rate for SGD, add --config.optimizer=sgd."
        )
    set_unset(config, base_lr=_rounded(rate), layer_decay=layer_decay(count_blocks(body, roles)))
    set_unset(config, head_lr_scale=1.0 if config.probe else _NEW_HEAD_SCALE)


def follow_probe(config: ConfigDict, error: float) -> None:
    """Revises a derived `base_lr`: features that serve well already have more to lose than gain."""
    if config.optimizer not in _SGD:
        factor = min(max(error / _USUAL_ERROR, _LEAST_FACTOR), _MOST_FACTOR)
        config.base_lr = max(_rounded(factor * config.base_lr), config.end_lr)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")  # So that all hosts agree to the bit.


def typical_size(arrays: Arrays) -> float:
    """The median root mean square of the matrices, or else of all arrays."""
    matrices = [array for name, array in arrays.items() if name.endswith("kernel")]
    sizes = [np.linalg.norm(x.ravel()) / math.sqrt(x.size) for x in matrices or arrays.values()]
    return float(np.median([float(size) for size in sizes if size] or [1.0]))


def relative_rate(parameters: int, batch: int, steps: int) -> float:
    """Larger models and longer runs take smaller steps, and larger batches longer ones."""
    share = _SHARE * math.sqrt(_PARAMETERS / parameters * batch / _BATCH)
    return min(share, _MOST_SHARE) * (_STEPS / max(steps, _STEPS)) ** 0.25


def layer_decay(blocks: int) -> float:
    return round(max(_LOWEST_LAYER ** (1 / (blocks + 1)), _STEEPEST_DECAY), 3) if blocks else 1.0
