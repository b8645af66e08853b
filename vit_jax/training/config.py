"""The fields that the trainer reads: their defaults, their derivation and their checks."""

import math

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.core.errors import (
    UserError,
    check_choice,
    check_count,
    check_number,
    check_share,
    unknown,
)
from vit_jax.io.files import is_here
from vit_jax.runtime.precision import compute_dtype
from vit_jax.training.optim.optimizers import DECAY_TYPES, OPTIMIZERS

# These may differ between launches of one run, since they do not change what is learned.
MAY_CHANGE = (
    "mesh.fsdp",
    "mesh.model",
    "accum_steps",
    "batch_eval",
    "views",
    "model.remat",
    "model.scan",
    "log_every",
    "eval_every",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "profile_steps",
    "max_unreadable",
    "tfds_data_dir",
    "fewshot.datasets",
    "fewshot.shots",
)


def trainer_config(task: str) -> ConfigDict:
    """The trainer's fields, to which a recipe adds its task's. Unset ones are derived at launch."""
    config = ConfigDict()
    config.task = task
    config.seed = 0
    config.dtype = "auto"

    config.batch = 128
    config.batch_eval = placeholder(int)
    config.accum_steps = 1
    config.train_size = placeholder(int)
    config.max_unreadable = 0.01
    config.total_steps = placeholder(int)
    config.epochs = placeholder(float)

    config.optimizer = "adamw"
    config.base_lr = 1e-3
    config.end_lr = 0.0
    config.head_lr_scale = 1.0
    config.layer_decay = 1.0
    config.warmup_steps = placeholder(int)
    config.warmup_share = 0.1
    config.decay_type = "cosine"
    config.decay_at = ()
    config.momentum = 0.9
    config.beta2 = 0.999
    config.adam_eps = 1e-8
    config.weight_decay = 0.0
    config.l2_penalty = 0.0
    config.grad_norm_clip = 1.0
    config.frozen = ()
    config.freeze_batch_norm = False
    config.ema_decay = 0.0
    config.sam = ConfigDict(dict(rho=0.0, group_size=placeholder(int)))

    config.log_every = placeholder(int)
    config.eval_every = placeholder(int)
    config.checkpoint_every = placeholder(int)
    config.checkpoint_minutes = 8.0  # With the save itself, a preemption costs under ten.
    config.keep_checkpoints = 3
    config.best_metric = placeholder(str)
    config.use_best = False
    config.profile_steps = 0

    config.mesh = ConfigDict(dict(fsdp=1, model=1))
    return config


def require_fields(config: ConfigDict, template: ConfigDict) -> None:
    if missing := [field for field in template if field not in config]:
        raise UserError(
            f"The config has no field {missing[0]!r}. Start it from a shipped one, with "
            "vit_jax.load_config(NAME), or for a task of your own from vit_jax.trainer_config."
        )


def require_exact_fields(config: ConfigDict, template: ConfigDict) -> None:
    require_fields(config, template)
    for field in config:
        if field not in template:
            raise unknown("config field", field, template)


def check_given(config: ConfigDict) -> None:
    """Checks the fields as launched, before the task spends time on data and weights."""
    require_fields(config, trainer_config(""))
    derived = ("batch", "batch_eval", "accum_steps", "train_size", "mesh.fsdp")
    for field in (*derived, "log_every", "eval_every", "checkpoint_every", "sam.group_size"):
        if config[field] is not None:
            check_count(field, config[field])
    for field in ("total_steps", "warmup_steps"):
        if config[field] is not None:
            check_count(field, config[field], least=0)
    check_count("profile_steps", config.profile_steps, least=0)
    for field in ("epochs", "base_lr", "head_lr_scale"):
        if config[field] is not None:
            check_number(field, config[field])
    for field in ("keep_checkpoints", "mesh.model"):
        check_count(field, config[field])
    for field in ("adam_eps", "weight_decay", "grad_norm_clip"):
        check_number(field, config[field])
    for field in ("end_lr", "l2_penalty", "sam.rho", "checkpoint_minutes"):
        check_number(field, config[field])
    for field in ("momentum", "beta2", "warmup_share", "ema_decay"):
        check_number(field, config[field], below=1)
    if config.layer_decay is not None:
        check_share("layer_decay", config.layer_decay, zero=False)
    check_share("max_unreadable", config.max_unreadable)
    check_number("seed", config.seed, below=2**32)
    check_choice("optimizer", config.optimizer, OPTIMIZERS)
    check_choice("decay_type", config.decay_type, DECAY_TYPES)
    for share in config.decay_at:
        check_share("decay_at", share)
    if config.decay_type == "steps" and not config.decay_at:
        raise UserError('decay_type="steps" needs decay_at: shares of the run, as in 0.6,0.9.')
    config.dtype = compute_dtype(config.dtype)


def derive_schedule(config: ConfigDict) -> None:
    """Fills in the steps and the intervals, once the task has told the size of its data."""
    check_count("batch", config.batch)
    check_number("base_lr", config.base_lr)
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


def drop_remote_init(config: ConfigDict, example: str) -> None:
    """For a plan, which then needs the model's name."""
    if config.init and not is_here(config.init):
        if not config.model.name:
            raise UserError(
                f"A plan downloads nothing, and {config.init} is not on this machine. Name its "
                f"architecture, as in --config.model.name={example}."
            )
        config.init = None


def is_stated(config: ConfigDict, *fields: str) -> bool:
    """Whether a plan can do without the data. It is an error if there is no data either."""
    unset = [field for field in fields if config[field] is None]
    if unset and not config.dataset:
        flags = " ".join(f"--config.{field}=N" for field in unset)
        raise UserError(f"A plan needs the size of the data. Add {flags}, or --config.dataset.")
    return not unset
