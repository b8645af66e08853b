"""Fills in an image task's preprocessing, from `init` or from the data."""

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
from vit_jax.weights.description import Description

_RANGE_SAMPLE = 200  # Images.
_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm")


def resolve_preprocessing(
    config: ConfigDict, init: Description | None, train: Examples | None
) -> None:
    if init:
        default = init.preprocessing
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
