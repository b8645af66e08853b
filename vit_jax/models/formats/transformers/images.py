"""Reads and writes a model of images or video, around its family's table of names."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from vit_jax.data.video.preprocessing import Clips
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.models.common.inheriting import computing_options
from vit_jax.models.formats.converting import (
    WRITERS,
    cannot_hold,
    check_exact,
    check_kept,
    imported,
)
from vit_jax.models.formats.transformers import family, preprocessing
from vit_jax.models.formats.transformers.family import Config, Imported, ReadArrays, Written
from vit_jax.weights import past, tensors
from vit_jax.weights.description import Arrays, Description, Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import ignore
from vit_jax.weights.torch_layers import with_counters

_IGNORED = (
    "embeddings.mask_token",
    "relative_position_index",
    "num_batches_tracked",
    "position_ids",
)


class ModelType(NamedTuple):
    """
    Attributes:
      prefix: starts the names of transformers' classes, as "ViT" does.
      scopes: what the names of its arrays may start with, besides the model type.
      unused: the starts of the names of those that belong to no image model, such as a decoder's.
    """

    prefix: str
    read: Callable[[Config, ReadArrays, str], Imported]
    only_square: bool = False
    scopes: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


Write = Callable[[Config, Description, Arrays], Written]  # Its first argument is the options.

MODEL_TYPES: dict[str, ModelType] = {}
WRITE: dict[type, Write] = {}  # By class, so that a head can call the writer of its backbone.


def register_reader(model_type: str, prefix: str, read: Any, example: str, **more: Any) -> None:
    """`example` is the name of such a model on the hub. `more` are fields of `ModelType`."""
    MODEL_TYPES[model_type] = ModelType(prefix, read, **more)
    family.READERS.added[model_type] = family.Reader(read_model, example)


def register_writer(write: Write, *kinds: type) -> None:
    WRITE.update(dict.fromkeys(kinds, write))
    WRITERS["transformers"] |= dict.fromkeys(kinds, functools.partial(_pack, write))


def read_model(repository: Repository, config: Config) -> Stored:
    return completed(
        _convert(config, repository.read_safetensors, repository.name), repository, config
    )


def completed(stored: Stored, repository: Repository, config: Config) -> Stored:
    """With the folder's preprocessing, the names of the classes, and what it was trained on."""
    usual, notes = stored.description.preprocessing, list(stored.notes)
    view = preprocessing.read(repository, usual, notes)
    if "image_size" in config and view.resolution != usual.resolution:
        sizes = ("{}x{}".format(*each.resolution) for each in (view, usual))
        notes.append("It runs at its processor's {} px, and not its config's {}.".format(*sizes))
    if isinstance(usual, Clips):
        notes.append(f"It does not say how clips were taken, so stride={usual.stride} is assumed.")
    classes, problem = stored.description.num_classes, config.get("problem_type")
    if classes == 1 and not problem:
        notes.append(
            "It has one output and no problem_type, so that output is read as a yes or no."
        )
    description = stored.description.replace(
        preprocessing=view,
        labels=family.label_names(config, classes),
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
    )
    description = past.read_into(description, repository, config)
    return dataclasses.replace(stored, description=description, notes=tuple(notes))


def _convert(config: Config, read_arrays: ReadArrays, source: str) -> Stored:
    kind, notes = MODEL_TYPES[config["model_type"]], list[str]()
    scope = "|".join(map(re.escape, (config["model_type"], *kind.scopes)))

    def bare() -> Arrays:
        arrays = {re.sub(rf"^({scope})\.", "", name): x for name, x in read_arrays().items()}
        if unused := [start for start in kind.unused if any(n.startswith(start) for n in arrays)]:
            notes.append(f"Took the image model alone, without {', '.join(unused)}.")
        used = {name: x for name, x in arrays.items() if not name.startswith(kind.unused)}
        return ignore(used, _IGNORED, notes)

    return imported(source, *kind.read(config, bare, source), notes)


def _pack(write: Write, description: Description, arrays: Arrays, approximate: bool) -> Content:
    written = write(computing_options(description), description, arrays)
    is_complete = "architectures" in written.config
    config, named = written[:2] if is_complete else _with_head(written, description)
    check_exact(written.caveat, approximate)
    config |= family.label_fields(description.names)
    config |= {"problem_type": "multi_label_classification"} if description.multi_label else {}
    config |= {"problem_type": "regression"} if description.regression else {}
    read_back = _convert(config, lambda: named, "the export").description
    check_kept(description, read_back, "transformers", written.spared)
    return as_files(
        description,
        config,
        with_counters(named) if written.counters else named,
        preprocessing.write(description.preprocessing, written.processor) | dict(written.settings),
    )


def as_files(
    description: Description, config: Config, named: Arrays, processor: Config
) -> dict[str, bytes]:
    about = past.pack_for_images(description)
    return {
        **about,
        tensors.FILE: tensors.pack(named, format="pt"),
        "preprocessor_config.json": json_bytes(processor),
        "config.json": json_bytes(config | past.pointer(about)),
    }


def _with_head(written: Written, description: Description) -> tuple[Config, Arrays]:
    config, named, (height, width) = *written[:2], description.preprocessing.resolution
    prefix, _, only_square, *_ = MODEL_TYPES[kind := config["model_type"]]
    if only_square and height != width:
        what = f"{description.model} at {height}x{width} px, but only square"
        raise cannot_hold("transformers", what)
    if description.num_classes:
        named = {n if "classifier." in n else f"{kind}.{n}": x for n, x in named.items()}
    more = {"architectures": [prefix + (written.head if description.num_classes else "Model")]}
    return config | more | input_fields(description), named


def input_fields(description: Description) -> Config:
    (height, width), channels = (
        description.preprocessing.resolution,
        description.preprocessing.channels,
    )
    return dict(image_size=height if height == width else [height, width], num_channels=channels)
