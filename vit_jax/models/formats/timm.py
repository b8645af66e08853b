"""Reads timm's folders. Neither it nor torch is imported."""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from vit_jax.core.errors import UserError
from vit_jax.core.registry import Registry
from vit_jax.data.image.preprocessing import Preprocessing, parse_size
from vit_jax.models.formats.converting import imported
from vit_jax.weights.description import Arrays, Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import ignore
from vit_jax.weights.torch_layers import IMAGENET_MEAN, IMAGENET_STD, require_settings

_HARMLESS_ARGUMENTS = (
    *("num_classes", "in_chans", "img_size", "global_pool"),
    *("dynamic_img_size", "strict_img_size", "drop_rate", "drop_path_rate"),
)


class Architectures(NamedTuple):
    """
    Attributes:
      pattern: of their names in timm.
      read: (its match, `model_args`, timm's arrays, the preprocessing, the source) -> our name,
        options and arrays.
      pool: the one `global_pool` that ours has.
      arguments: those of `model_args` that have a counterpart here.
    """

    pattern: str
    read: Callable[..., tuple[str, dict[str, Any], Arrays]]
    pool: str
    arguments: Collection[str] = ()


TIMM = Registry[Architectures]("architecture", "vit_jax.models")  # Keyed as errors list them.


def read(repository: Repository, config: dict[str, Any]) -> Stored:
    source, architecture, notes = repository.name, str(config["architecture"]), list[str]()
    found = ((each, re.fullmatch(each.pattern, architecture)) for each in TIMM.values())
    family, match = next((pair for pair in found if pair[1]), (None, None))
    if not family:
        raise UserError(
            f"{source} is timm's {architecture!r}, for which there is no import table. There are "
            f"tables for {', '.join(TIMM)}."
        )
    arguments = config.get("model_args") or {}
    if others := arguments.keys() - {*_HARMLESS_ARGUMENTS, *family.arguments}:
        raise UserError(f"{source} has the model_args {sorted(others)}, which cannot be imported.")
    # The oldest files have no `pretrained_cfg`, and its fields at the top.
    view = _preprocessing(config.get("pretrained_cfg", config), arguments, source)
    for settings in (config, arguments):
        require_settings({k: v for k, v in settings.items() if v}, source, global_pool=family.pool)
    arrays = ignore(repository.read_safetensors(), ("num_batches_tracked",), notes)
    stored = imported(source, *family.read(match, arguments, arrays, view, source), view, notes)
    names = config.get("label_names") or config.get("labels")
    labels = _labels(names, stored.description.num_classes)
    return dataclasses.replace(stored, description=stored.description.replace(labels=labels))


def _preprocessing(
    settings: dict[str, Any], arguments: dict[str, Any], source: str
) -> Preprocessing:
    """At the size that the model was trained at, which is also timm's default."""
    channels, *size = settings.get("input_size", (3, 224, 224))
    channels = arguments.get("in_chans", channels)
    require_settings(settings, source, crop_mode="center")
    return Preprocessing(
        parse_size(arguments.get("img_size", size), f"The input size of {source}"),
        channels,
        tuple(settings.get("mean", IMAGENET_MEAN))[:channels],
        tuple(settings.get("std", IMAGENET_STD))[:channels],
        settings.get("interpolation", "bicubic"),
        min(settings.get("crop_pct", 0.875), 1),
    )


def _labels(names: Any, classes: int) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(classes)]
    return tuple(map(str, names)) if names and len(names) == classes else None
