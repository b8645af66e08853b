"""Fills in an image task's model and preprocessing, from `init` or from the data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.dataset import Examples
from vit_jax.data.image.decoding import range_of
from vit_jax.data.image.depth import Range
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.media import IMAGES
from vit_jax.models import registry
from vit_jax.models.perceiver import Perceiver
from vit_jax.tasks import budget
from vit_jax.weights.adapt import TRAINING_OPTIONS, inherit_options
from vit_jax.weights.stored import Description

_RANGE_SAMPLE = 200  # Images.
_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm")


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
    config: ConfigDict, init: Description | None, train: Examples | None
) -> None:
    if init:
        default = init.picture
    elif shape := train and train.fixed_shape():
        default = Preprocessing((shape[0], shape[1]), shape[2])
    else:
        default = Preprocessing()
    given = {key: value for key, value in config.preprocess.items() if value is not None}
    if train and "value_range" not in given and (found := sampled_range(train)):
        log.info("Images of over 8 bits go from {:g} for black to {:g} for white.".format(*found))
        given["value_range"] = found
    if config.resolution is not None:
        given["resolution"] = config.resolution
    resolved = dataclasses.asdict(dataclasses.replace(default, **given))
    config.resolution = resolved.pop("resolution")
    config.preprocess = ConfigDict({field: resolved[field] for field in config.preprocess})


def sampled_range(examples: Examples) -> Range | None:
    return range_of(_some_inputs(examples))


def _some_inputs(train: Examples) -> Iterator[Any]:
    """Spread over all classes. Of a folder of frames, the first."""
    for index in range(0, len(train), -(-len(train) // _RANGE_SAMPLE)):
        with contextlib.suppress(UserError):
            item = train.input_at(index)
            is_folder = isinstance(item, str) and os.path.isdir(item)
            if is_folder:
                yield from IMAGES.find(Path(item))[:1]
            elif not isinstance(item, str) or item.lower().endswith(_MAY_BE_DEEP):
                yield item
