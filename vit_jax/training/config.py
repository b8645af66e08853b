"""The fields that the trainer reads: their defaults, their derivation and their checks."""

import math
from typing import Annotated, Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict
from pydantic import Field

from vit_jax.core.errors import UserError, unknown
from vit_jax.core.fields import (
    Amount,
    Count,
    Fields,
    PositiveShare,
    Rate,
    Several,
    Share,
    Whole,
    checked,
    one_of,
)
from vit_jax.runtime.precision import compute_dtype
from vit_jax.training.optim.optimizers import DECAY_TYPES, OPTIMIZERS

MEMBERS = "tasks"  # The group of a config that holds other tasks' configs, each under a name.


class SamFields(Fields):
    rho: Amount = 0.0  # How far sharpness-aware minimisation steps uphill. 0 turns it off.
    group_size: Count | None = None  # The examples that share a step uphill. None: the whole batch.


class LoraFields(Fields):
    rank: Whole = 0  # Above 0, the weights stay frozen, and adapters of this rank are trained.
    alpha: Annotated[Amount, Field(gt=0)] = 32.0  # An adapter is scaled by `alpha / rank`.
    lr_scale: Amount = 10.0  # A factor on the learning rate of the adapters.
    params: Several[str] = ("*",)  # Globs of the parameters whose kernels get an adapter.
    # Globs of those to train whole, beside the head. The ones that `init` lacks are added.
    whole: Several[str] = ()


class MeshFields(Fields):
    # The devices that share one copy of the weights and the optimizer's state. None: the fewest
    # with which those take no more than an eighth of a device's memory.
    fsdp: Count | None = 1
    model: Count = 1  # The devices that divide each layer's heads and hidden units among them.


class TrainerConfig(Fields):
    task: str = ""  # The name of a registered task.
    seed: Annotated[Whole, Field(lt=2**32)] = 0  # Fixes the first weights and every random choice.
    dtype: str = "auto"  # The type to compute in: `float32`, `bfloat16`, or `auto` for the faster.

    batch: Count | None = 128  # The examples of one step, on all devices together.
    batch_eval: Count | None = None  # The same for evaluation. None: `batch / accum_steps`.
    accum_steps: Count | None = 1  # Compute a batch in this many parts. None: the fewest that fit.
    train_size: Count | None = None  # The number of training examples. None: counted in the data.
    max_unreadable: Share = 0.01  # The run stops if a greater share of the files is unreadable.
    total_steps: Whole | None = None  # The length of the run. None: it follows from `epochs`.
    epochs: Amount | None = None  # The length in passes over the data.
    # Stop after this many evaluations without a better `best_metric`. It turns `use_best` on.
    patience: Count | None = None
    branch_from: str | None = None  # Another run's checkpoint, to go on from with a new schedule.

    # `adamw`, `lamb`, `sgd`, `nesterov`, `rmsprop`, `muon`, or a name from `register_optimizer`.
    optimizer: Annotated[str, one_of(OPTIMIZERS)] = "adamw"
    base_lr: Amount | None = 1e-3  # The peak learning rate.
    end_lr: Amount = 0.0  # The rate at the end of the decay.
    head_lr_scale: Amount | None = 1.0  # A factor on the learning rate of the head.
    layer_decay: PositiveShare | None = 1.0  # Each block's rate is this share of the next block's.
    warmup_steps: Whole | None = None  # The steps in which the rate rises to its peak.
    warmup_share: Rate = 0.1  # The same as a share of the run, if `warmup_steps` is None.
    # How the rate then falls: `cosine`, `linear`, `polynomial` (of power 0.9), `constant`, `steps`,
    # `rsqrt` (with the inverse square root of the step), `cooldown` (held, and then linearly), or
    # `exponential` (by the same factor at each step, to `end_lr`).
    decay_type: Annotated[str, one_of(DECAY_TYPES)] = "cosine"
    decay_at: Several[Share] = ()  # For `steps`: the shares of the run where it drops to a tenth.
    cooldown_share: PositiveShare = 0.2  # For `cooldown`: the share of the run in which it falls.
    momentum: Rate = 0.9  # SGD's momentum, or Adam's first decay rate.
    beta2: Rate = 0.999  # Adam's second decay rate, or RMSProp's.
    adam_eps: Amount = 1e-8  # Adam's or RMSProp's epsilon.
    weight_decay: Amount = 0.0  # As in AdamW. It spares norms, biases, positions and class tokens.
    l2_penalty: Amount = 0.0  # Weight decay that is added to the clipped gradient instead.
    grad_norm_clip: Amount = 1.0  # The largest norm of the whole gradient. 0 turns clipping off.
    # Globs of the parameters that are not trained. `backbone` stands for all but the head.
    frozen: Several[Any] | None = ()
    freeze_batch_norm: bool | None = False  # Keep BatchNorm's statistics as they are.
    ema_decay: Rate = 0.0  # Above 0, the model is a moving average of the weights, with this decay.
    sam: SamFields = SamFields()
    lora: LoraFields = LoraFields()

    log_every: Count | None = None  # In steps. None: a hundredth of the run, and at most 100.
    eval_every: Count | None = None  # In steps. None: a tenth of the run, and at least 200.
    checkpoint_every: Count | None = None  # In steps. None: a tenth of the run, from 10 to 1,000.
    checkpoint_minutes: Amount = 8.0  # Also save after this long without a checkpoint. 0: never.
    keep_checkpoints: Count = 3  # How many of the newest checkpoints are kept.
    # The best checkpoint by this result of evaluation is kept too. `-loss` means the lowest loss.
    best_metric: str | None = None
    use_best: bool = False  # The run's model is its best checkpoint, and not its last.
    profile_steps: Whole = 0  # Record a profiler's trace of this many steps at each launch.
    mesh: MeshFields = MeshFields()


def trainer_config(task: str) -> ConfigDict:
    """A config with the trainer's fields, for the task of that name."""
    config = TrainerConfig.as_config()
    config.task = task
    return config


def check_config(config: ConfigDict, fields: type[TrainerConfig]) -> None:
    """Checks the config as launched, before the task spends time on data and weights."""
    given, declared = flatten_dict(config.to_dict(), sep="."), fields.declared()
    for name, (kind, _) in declared.items():
        if name not in given:
            raise UserError(f"The config has no field {name!r}. Pass it to vit_jax.load_config.")
        checked(name, given[name], kind)
    # A task that declares no fields may read any. Models and members check their own.
    for name in given if fields is not TrainerConfig else ():
        if name not in declared and not name.startswith(("model.", f"{MEMBERS}.")):
            raise unknown("config field", name, declared)
    if config.decay_type == "steps" and not config.decay_at:
        raise UserError('decay_type="steps" needs decay_at: shares of the run, as in 0.6,0.9.')
    if config.decay_type == "exponential" and not config.end_lr:
        raise UserError('decay_type="exponential" needs an end_lr above 0.')
    config.dtype = compute_dtype(config.dtype)


def derive_schedule(config: ConfigDict) -> None:
    """Fills in the steps and the intervals, once the task has told the size of its data."""
    checked("batch", config.batch, Count)
    checked("base_lr", config.base_lr, Amount)
    if config.end_lr > config.base_lr:
        raise UserError(f"end_lr ({config.end_lr}) exceeds base_lr ({config.base_lr}). Lower it.")
    group = config.sam.group_size
    if config.sam.rho and group and group < config.batch and config.batch % group:
        raise UserError(f"sam.group_size ({group}) must divide batch ({config.batch}).")
    steps = derive_steps(config)
    set_unset(
        config,
        head_lr_scale=1.0,
        layer_decay=1.0,
        warmup_steps=round(config.warmup_share * steps),
        log_every=min(max(steps // 100, 1), 100),
        # Short runs evaluate at the end alone, since evaluating can cost as much as they do.
        eval_every=max(-(-steps // 10), min(steps, 200), 1),
        checkpoint_every=min(max(-(-steps // 10), 10), 1000),
    )
    if config.warmup_steps > steps:
        raise UserError(
            f"warmup_steps ({config.warmup_steps}) exceeds total_steps ({steps}), so the rate "
            "would never reach base_lr."
        )


def derive_steps(config: ConfigDict) -> int:
    """Fills in `total_steps` from `epochs`, unless it is set, and gives it."""
    if config.total_steps is None:
        if not config.epochs or config.train_size is None:
            raise UserError("Set total_steps, or else epochs (above 0) and train_size.")
        config.total_steps = math.ceil(config.epochs * config.train_size / config.batch)
    return config.total_steps


def set_unset(config: ConfigDict, **values: object) -> None:
    for field, value in values.items():
        if config[field] is None:
            config[field] = value


def check_stated(config: ConfigDict, **found: int) -> None:
    """Fills in what the data tells; where the config states it, the two must agree."""
    set_unset(config, **found)
    if wrong := {field: value for field, value in found.items() if config[field] != value}:
        stated = " and ".join(f"{field} = {config[field]}" for field in wrong)
        flags = " ".join(f"--config.{field}={value}" for field, value in wrong.items())
        raise UserError(
            f"The config says {stated}, but {config.dataset} gives "
            f"{' and '.join(map(str, wrong.values()))}. If the data is right, add {flags}."
        )
