"""Reads and writes a model of images or video, around its family's table of names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.video.preprocessing import Clips
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.models.common.inheriting import computing_options
from vit_jax.models.formats.converting import WRITERS, cannot_hold, check_kept, imported
from vit_jax.models.formats.transformers import family, preprocessing
from vit_jax.models.formats.transformers.family import Config, Imported, ReadArrays, Written
from vit_jax.weights import past, tensors
from vit_jax.weights.description import Arrays, Description, Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import ignore

_IGNORED = ("embeddings.mask_token", "relative_position_index", "num_batches_tracked")


class ModelType(NamedTuple):
    """`prefix` starts the names of transformers' classes, as "ViT" does."""

    prefix: str
    read: Callable[[Config, ReadArrays, str], Imported]
    only_square: bool


Write = Callable[[Config, Description, Arrays], Written]  # Its first argument is the options.

MODEL_TYPES: dict[str, ModelType] = {}
WRITE: dict[type, Write] = {}  # By class, so that a head can call the writer of its backbone.


def register_reader(model_type: str, prefix: str, read: Any, *, only_square: bool = False) -> None:
    MODEL_TYPES[model_type] = ModelType(prefix, read, only_square)
    family.READERS.added[model_type] = _read


def register_writer(write: Write, *kinds: type) -> None:
    WRITE.update(dict.fromkeys(kinds, write))
    WRITERS["transformers"] |= dict.fromkeys(kinds, functools.partial(_pack, write))


def _read(repository: Repository, config: Config) -> Stored:
    stored = _convert(config, repository.read_safetensors, repository.name)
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
    about = past.read(repository, config)
    description = stored.description.replace(
        preprocessing=dataclasses.replace(view, value_range=about.pop("value_range", None)),
        labels=family.label_names(config, classes),
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
        **about,
    )
    return dataclasses.replace(stored, description=description, notes=tuple(notes))


def _convert(config: Config, read_arrays: ReadArrays, source: str) -> Stored:
    kind, notes = config["model_type"], list[str]()

    def bare() -> Arrays:
        arrays = {name.removeprefix(f"{kind}."): x for name, x in read_arrays().items()}
        return ignore(arrays, _IGNORED, notes)

    return imported(source, *MODEL_TYPES[kind].read(config, bare, source), notes)


def _pack(write: Write, description: Description, arrays: Arrays, approximate: bool) -> Content:
    written = write(computing_options(description), description, arrays)
    is_complete = "architectures" in written.config
    config, named = written[:2] if is_complete else _with_head(written, description)
    if written.caveat and not approximate:
        raise UserError(
            f"{written.caveat}, so it would compute other logits. Take --format=native, or accept "
            "that with --approximate."
        )
    config |= family.label_fields(description.names)
    config |= {"problem_type": "multi_label_classification"} if description.multi_label else {}
    config |= {"problem_type": "regression"} if description.regression else {}
    read_back = _convert(config, lambda: named, "the export").description
    check_kept(description, read_back, "transformers", written.spared)
    # torch expects each BatchNorm to have a count of its steps.
    variances = [name for name in named if "running_var" in name]
    counters = (name.replace("running_var", "num_batches_tracked") for name in variances)
    named |= dict.fromkeys(counters, np.zeros((), np.int64))
    about = past.pack(
        description.memory,
        columns=description.columns,
        value_range=description.preprocessing.value_range,
        data_fingerprint=description.data_fingerprint,
        kept_a_holdout=description.data_fingerprint and description.kept_a_holdout,
    )
    processor = preprocessing.write(description.preprocessing, written.processor)
    return {
        **about,
        tensors.FILE: tensors.pack(named, format="pt"),
        "preprocessor_config.json": json_bytes(processor),
        "config.json": json_bytes(config | past.pointer(about)),
    }


def _with_head(written: Written, description: Description) -> tuple[Config, Arrays]:
    config, named, (height, width) = *written[:2], description.preprocessing.resolution
    prefix, _, only_square = MODEL_TYPES[kind := config["model_type"]]
    if only_square and height != width:
        what = f"{description.model} at {height}x{width} px, but only square"
        raise cannot_hold("transformers", what)
    if description.num_classes:
        named = {n if "classifier." in n else f"{kind}.{n}": x for n, x in named.items()}
    more: Config = dict(
        architectures=[prefix + (written.head if description.num_classes else "Model")],
        image_size=height if height == width else [height, width],
        num_channels=description.preprocessing.channels,
    )
    return config | more, named
