"""Fills in an image task's model and preprocessing, from `init` or from the data."""

import dataclasses

from ml_collections import ConfigDict

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.log import log
from vit_jax.models import registry
from vit_jax.models.perceiver import Perceiver
from vit_jax.tasks import budget
from vit_jax.weights.adapt import TRAINING_OPTIONS, inherit_options
from vit_jax.weights.stored import Description


def resolve_model(config: ConfigDict, init: Description | None, *, new_head: bool) -> None:
    given = config.model.to_dict()
    name = given.pop("name")
    left_open = {key: given.pop(key) for key in budget.LOOP_OPTIONS if given.get(key, 0) is None}
    if init and registry.is_kind(init.model, Perceiver):
        # Its recipes state sizes, to train from scratch.
        log.info(f"{config.init} sets the Perceiver's size, whatever the config says.")
        given = {key: value for key, value in given.items() if key in (*TRAINING_OPTIONS, "inputs")}
    if init:
        options = inherit_options(init, name, given, config.get("resolution"), new_head=new_head)
    else:
        options = registry.resolve_options(name, given)
    left_open = {key: None for key in left_open if key in options}  # Not every model scans.
    config.model = ConfigDict({"name": registry.canonical_name(name), **options, **left_open})


def resolve_preprocessing(
    config: ConfigDict, init: Description | None, shape: tuple[int, ...] | None
) -> None:
    if init:
        default = init.picture
    elif shape:
        default = Preprocessing((shape[0], shape[1]), shape[2])
    else:
        default = Preprocessing()
    given = {key: value for key, value in config.preprocess.items() if value is not None}
    if config.resolution is not None:
        given["resolution"] = config.resolution
    resolved = dataclasses.asdict(dataclasses.replace(default, **given))
    config.resolution = resolved.pop("resolution")
    config.preprocess = ConfigDict({field: resolved[field] for field in config.preprocess})
