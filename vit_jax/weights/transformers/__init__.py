"""Reads a model that transformers' `save_pretrained` wrote. Neither it nor torch is imported."""

import dataclasses
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.data.video.preprocessing import Clips
from vit_jax.weights import past
from vit_jax.weights.hub import Repository
from vit_jax.weights.importing import count_classes, imported
from vit_jax.weights.rules import ignore
from vit_jax.weights.stored import Arrays, Description, Stored
from vit_jax.weights.transformers import convnets, swin, upernet, video, vit
from vit_jax.weights.transformers.preprocessing import read_preprocessing

_READERS = dict(
    vit=vit.read_vit,
    deit=vit.read_deit,
    dinov2=vit.read_dinov2,
    swin=swin.read,
    convnext=convnets.read_convnext,
    resnet=convnets.read_resnet,
    bit=convnets.read_bit,
    upernet=upernet.read,
    vivit=video.read_vivit,
    timesformer=video.read_timesformer,
)
_IGNORED = ("embeddings.mask_token", "relative_position_index", "num_batches_tracked")


def read(repository: Repository, config: dict[str, Any]) -> Stored:
    source, kind, notes = repository.name, config.get("model_type"), list[str]()
    if not isinstance(kind, str) or kind not in _READERS:
        raise UserError(
            f"{source} has model_type {kind!r} in its config.json, for which there is no import "
            f"table. There are tables for transformers' {', '.join(_READERS)}."
        )

    def read_arrays() -> Any:
        return _bare(repository.read_safetensors(), kind, notes)

    model, options, arrays, usual = _READERS[kind](config, read_arrays, source)
    preprocessing = read_preprocessing(repository, usual, notes)
    if "image_size" in config and preprocessing.resolution != usual.resolution:
        sizes = ("{}x{}".format(*each.resolution) for each in (preprocessing, usual))
        notes.append("It runs at its processor's {} px, and not its config's {}.".format(*sizes))
    if isinstance(usual, Clips):
        notes.append(f"It does not say how clips were taken, so stride={usual.stride} is assumed.")
    labels = label_names(config, count_classes(arrays, source))
    problem = config.get("problem_type")
    if count_classes(arrays, source) == 1 and not problem:
        notes.append(
            "It has one output and no problem_type, so that output is read as a yes or no."
        )
    stored = imported(source, model, options, arrays, preprocessing, notes, labels)
    about = past.read(repository, config)
    known = dataclasses.replace(
        stored.description,
        preprocessing=dataclasses.replace(
            stored.description.picture, value_range=about.pop("value_range", None)
        ),
        **about,
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
    )
    return dataclasses.replace(stored, description=known)


def describe(config: dict[str, Any], found: Arrays) -> Description:
    """What `read` would make of such a folder, but for its preprocessing and its labels."""
    kind, source = config["model_type"], "the export"
    return imported(
        source, *_READERS[kind](config, lambda: _bare(found, kind, []), source), []
    ).description


def _bare(found: Arrays, kind: str, notes: list[str]) -> Arrays:
    return ignore({k.removeprefix(f"{kind}."): x for k, x in found.items()}, _IGNORED, notes)


def label_names(config: dict[str, Any], classes: int) -> tuple[str, ...] | None:
    names = config.get("id2label") or {}
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(classes))
    return None if labels == tuple(f"LABEL_{index}" for index in range(classes)) else labels
