"""Fits stored weights to a model. Every array is used, resized, reset or dropped by name."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vit_jax.errors import UserError, some
from vit_jax.layers.resize import resize_grid
from vit_jax.log import log
from vit_jax.models import registry
from vit_jax.trees import Variables, named_leaves
from vit_jax.weights.stored import HEAD, Arrays, Description, Stored

# These say how a model was trained and not what it computes, so they are not handed on.
_TRAINING_OPTIONS = ("dropout", "attention_dropout", "drop_path", "head_bias", "remat", "scan")

# The parts that come and go, or change shape, with an option.
_PARTS_OF_OPTION = {
    "pool": ("params/class_token", "params/positions/prefix", "params/pool/"),
    "positions": ("params/positions/",),
    "pre_logits": ("params/pre_logits/", HEAD),
}
_GRID = "params/positions/grid"


def inherit_options(
    stored: Description, model: str, overrides: Mapping[str, Any], *, new_head: bool
) -> dict[str, Any]:
    """All options of `model`: those of the source, under its name's size, under `overrides`."""
    defaults = registry.default_options(model)
    same_model = registry.canonical_name(model) == stored.model
    inherited = {
        key: value
        for key, value in stored.options.items()
        if key not in _TRAINING_OPTIONS and (same_model or key in defaults)
    }
    if new_head and inherited.get("pre_logits"):
        inherited["pre_logits"] = 0  # It belongs to the old classes, as in Google's fine-tuning.
    size = {} if same_model else registry.size_options(model)
    return registry.resolve_options(model, {**inherited, **size, **overrides})


def adapt(
    stored: Stored, target: Variables, options: Mapping[str, Any], *, keep_head: bool
) -> tuple[Arrays, list[str]]:
    """The arrays for the abstract variables `target`, and a report.

    An array that the result leaves out is to be initialised afresh, and the report says so.
    """
    wanted = named_leaves(target)
    before = registry.default_options(stored.description.model) | dict(stored.description.options)
    loose = tuple(
        part
        for option, parts in _PARTS_OF_OPTION.items()
        if options.get(option) != before.get(option)
        for part in parts
    )
    keep_head = keep_head and HEAD not in loose
    replaced: tuple[str, ...] = () if keep_head else (HEAD,)
    if options.get("pre_logits") != before.get("pre_logits"):
        replaced += ("params/pre_logits/",)
    arrays = {name: x for name, x in stored.arrays.items() if not name.startswith(replaced)}
    report = list(stored.notes)

    if _GRID in arrays and _GRID in wanted and arrays[_GRID].shape[:2] != wanted[_GRID].shape[:2]:
        old, new, method = arrays[_GRID].shape, wanted[_GRID].shape, options["position_resize"]
        arrays[_GRID] = resize_grid(arrays[_GRID], new[:2], method)
        report.append(
            f"Resized the positions from {old[0]}x{old[1]} to {new[0]}x{new[1]} ({method})."
        )

    for name in sorted(arrays.keys() & wanted.keys()):
        if arrays[name].shape != wanted[name].shape:
            raise UserError(
                f"{name} has the shape {stored.arrays[name].shape} in {stored.source}, but the "
                f"model needs {wanted[name].shape}. Leave the model's name and size unset, so that "
                "the checkpoint decides them."
            )
    dropped, fresh = stored.arrays.keys() - wanted.keys(), wanted.keys() - arrays.keys()
    if extra := sorted(name for name in dropped if not name.startswith(loose + replaced)):
        raise UserError(
            f"{stored.source} holds arrays that the model has no place for: {some(extra)}."
        )
    if lacking := sorted(name for name in fresh if not name.startswith(loose + replaced)):
        raise UserError(f"{stored.source} lacks arrays that the model needs: {some(lacking)}.")

    arrays = {name: x for name, x in arrays.items() if name in wanted}
    if dropped:
        report.append(f"Dropped: {_parts(dropped)}.")
    if initialised := {name for name in fresh if not name.startswith(HEAD)}:
        report.append(f"Initialised afresh: {_parts(initialised)}.")
    if (kernel := HEAD + "kernel") in fresh:
        arrays[kernel] = np.zeros(wanted[kernel].shape, np.float32)
        report.append(f"Reset the head to zeros, for {wanted[kernel].shape[-1]} classes.")
    elif kernel in wanted:
        report.append(f"Kept the head and its {wanted[kernel].shape[-1]} classes.")
    return arrays, report


def _parts(names: Iterable[str]) -> str:
    """The top-level modules of `names`; the grid and the prefix of the positions stay apart."""
    paths = [name.split("/")[1:] for name in names]
    return ", ".join(sorted({"/".join(p) if p[0] == "positions" else p[0] for p in paths}))


def log_report(source: str, model: str, report: Iterable[str]) -> None:
    log.info("\n  ".join([f"Loaded {model} from {source}.", *report]))
