"""Optimizers and schedules, over parameters that are named like "head/kernel"."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.trees import is_within
from vit_jax.layers import low_rank
from vit_jax.layers.roles import Roles
from vit_jax.training.optim.layer_decay import rate_scales
from vit_jax.training.stacking import STACK

# From the share of the steps after warm-up that is done, to the share of the rate that is left.
DECAYS: dict[str, Callable[[Any], Any]] = {
    "cosine": lambda done: (1 + jnp.cos(np.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "polynomial": lambda done: jnp.maximum(1 - done, 0) ** 0.9,
    "constant": jnp.ones_like,
}
DECAY_TYPES = (*DECAYS, "steps", "rsqrt", "cooldown", "exponential")


def learning_rate(config: ConfigDict) -> optax.Schedule:
    """The rate of the update that follows `step` finished steps. No step has a rate of zero."""
    base, warmup, decay_type = config.base_lr, config.warmup_steps, config.decay_type
    decay_steps = max(config.total_steps - warmup, 1)
    floor = config.end_lr / base if config.end_lr else 0

    def schedule(step: Any) -> Any:
        rising = (step + 1) / max(warmup, 1)
        if decay_type == "rsqrt":  # The 2017 Transformer's, which does not depend on the end.
            return base * jnp.minimum(rising, rising**-0.5)
        if decay_type == "exponential":
            falling = floor ** ((step - warmup) / decay_steps)
            return base * jnp.where(step < warmup, rising, falling)
        if decay_type == "steps":  # To a tenth, at each of those shares of the whole run.
            falling = 0.1 ** sum(step >= round(at * config.total_steps) for at in config.decay_at)
        elif decay_type == "cooldown":
            cooling = max(round(config.cooldown_share * config.total_steps), 1)
            falling = jnp.minimum((config.total_steps - step) / min(cooling, decay_steps), 1)
        else:
            falling = DECAYS[decay_type]((step - warmup) / decay_steps)
        if floor:
            falling = floor + (1 - floor) * falling
        return base * jnp.where(step < warmup, rising, falling)

    return schedule


def _adam(config: ConfigDict, _: Roles) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.momentum, config.beta2, config.adam_eps)


def _sgd(config: ConfigDict, _: Roles) -> optax.GradientTransformation:
    return optax.trace(config.momentum)


def _nesterov(config: ConfigDict, _: Roles) -> optax.GradientTransformation:
    return optax.trace(config.momentum, nesterov=True)


def _rmsprop(config: ConfigDict, _: Roles) -> optax.GradientTransformation:
    """TensorFlow's, whose mean square starts at 1 and whose epsilon is under the root."""
    scaled = optax.scale_by_rms(config.beta2, config.adam_eps, initial_scale=1.0)
    return optax.chain(scaled, optax.trace(config.momentum))


def _muon(config: ConfigDict, roles: Roles) -> optax.GradientTransformation:
    """Orthogonalised momentum for the kernels between embedding and head, and Adam for the rest."""

    def as_matrix(name: str, rank: int) -> optax.contrib.MuonDimensionNumbers | None:
        is_outer = roles.locate(name)[1].startswith(("embedding/", "head/"))
        if is_outer or not name.endswith("/kernel"):
            return None
        inputs = input_axes(name, rank)
        return optax.contrib.MuonDimensionNumbers(inputs, tuple(range(inputs[-1] + 1, rank)))

    # A rate of -1 leaves the bare direction. At an RMS of 0.2 it takes the same rates as Adam's.
    return optax.contrib.muon(
        -1.0,
        eps=config.adam_eps,
        adam_b1=config.momentum,
        adam_b2=config.beta2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: {
            name: as_matrix(name, jnp.ndim(value)) if hasattr(value, "ndim") else None
            for name, value in params.items()
        },
    )


# Each gives the direction of the update, which `create_optimizer` then scales by the rate.
BUILT_IN = {"adamw": _adam, "lamb": _adam, "sgd": _sgd, "nesterov": _nesterov, "muon": _muon}
BUILT_IN["rmsprop"] = _rmsprop
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = dict(BUILT_IN)


def register_optimizer(name: str, factory: Callable[..., optax.GradientTransformation]) -> None:
    """Lets `config.optimizer = name` choose an optax optimizer, such as `optax.lion`.

    `factory` is called with the schedule of the learning rate. The config's clipping, weight decay,
    layer decay and freezing all apply to it.
    """
    if name in BUILT_IN:
        raise UserError(f"{name!r} is a built-in optimizer. Choose another name.")

    def direction(config: ConfigDict, _: Roles) -> optax.GradientTransformation:
        rate = learning_rate(config)
        unscaled = optax.scale_by_schedule(lambda step: -1 / jnp.maximum(rate(step), 1e-30))
        return optax.chain(factory(rate), unscaled)

    OPTIMIZERS[name] = direction


def create_optimizer(
    config: ConfigDict, params: Mapping[str, Any], names: Collection[str], roles: Roles
) -> optax.GradientTransformation:
    """For a flat dict of the parameters `names`. `params` has all, or their shapes."""
    clip, found = config.grad_norm_clip, roles.among(params)
    in_head = {name: found.in_head(name) for name in names}
    is_adapter = {name: low_rank.is_adapter(name) for name in names}
    decayed, l2 = {name: decays(name) for name in names}, config.l2_penalty
    # Checkpoints know the states by these names, so a new stage does not move the others.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(clip) if clip else optax.identity()),
        ("l2", optax.add_decayed_weights(l2, decayed) if l2 else optax.identity()),
        ("direction", OPTIMIZERS[config.optimizer](config, roles)),
        ("decay", optax.add_decayed_weights(config.weight_decay, decayed)),
        ("trust", _trust_ratio() if config.optimizer == "lamb" else optax.identity()),
        ("head", optax.masked(optax.scale(config.head_lr_scale), in_head)),
        ("lora", optax.masked(optax.scale(config.lora.lr_scale), is_adapter)),
        ("layers", _by_layer(params, config.layer_decay, found)),
        ("rate", optax.scale_by_learning_rate(learning_rate(config))),
    )


def _trust_ratio() -> optax.GradientTransformation:
    """LAMB's (You et al., 2020): an update is as long as its array, or as its block of a stack."""
    whole = optax.scale_by_trust_ratio()

    def scale(update: Any, param: Any) -> Any:
        return whole.update(update, whole.init(param), param)[0]

    def scale_all(updates: Any, params: Any) -> Any:
        return {
            n: (jax.vmap(scale) if STACK in n else scale)(x, params[n]) for n, x in updates.items()
        }

    return optax.stateless(scale_all)


def _by_layer(
    params: Mapping[str, Any], decay: float, roles: Roles
) -> optax.GradientTransformation:
    if decay == 1 and not roles.rates:
        return optax.identity()
    scales: Any = dict.fromkeys(params, 1.0) if decay == 1 else rate_scales(params, decay, roles)
    for glob, factor in roles.rates.items():
        scales |= {name: factor * scales[name] for name in params if is_within(name, [glob])}
    return optax.stateless(lambda updates, _: {n: x * scales[n] for n, x in updates.items()})


def input_axes(name: str, rank: int) -> tuple[int, ...]:
    """A query, key or value kernel is [D, heads, d]; every other has its outputs last."""
    to_heads = name.endswith(("query/kernel", "key/kernel", "value/kernel"))
    return tuple(range(STACK in name, rank))[: 1 if to_heads else -1]


def decays(name: str) -> bool:
    """Kernels and embedding tables decay; norms, biases, positions and class tokens do not."""
    return name.rpartition("/")[2] in ("kernel", "embedding") and "position" not in name
