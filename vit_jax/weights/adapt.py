"""Fits stored weights to a model. Every array is used, resized, reset or dropped by name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.layers.resize import resize_grid
from vit_jax.models import registry
from vit_jax.weights import inflating
from vit_jax.weights.stored import CLASSIFIERS, GRID, HEAD, Arrays, Description, Stored

# These say how a model was trained and not what it computes, so they are not handed on.
TRAINING_OPTIONS = (
    *("dropout", "attention_dropout", "drop_path", "decoder_dropout"),
    *("head_bias", "init_std", "remat", "scan", "tubelet_init", "modality_dropout"),
)

# The parts that come and go, or change shape, with an option.
_TOKENS = ("params/class_token", "params/distillation_token", "params/positions/prefix")
_HEAD_AND_STATISTICS = (HEAD, "batch_stats/head/")
_PARTS_OF_OPTION = {
    "decoder": (*_HEAD_AND_STATISTICS, "params/norm/", "params/pool/", "params/pre_logits/"),
    "decoder_width": _HEAD_AND_STATISTICS,
    "pool": (*_TOKENS, "params/pool/", HEAD + "distillation/"),
    "auxiliary_width": _HEAD_AND_STATISTICS,
    "positions": ("params/positions/",),
    "pre_logits": ("params/pre_logits/", HEAD),
}


def computing_options(stored: Description) -> dict[str, Any]:
    """All options that bear on what the model computes once it is trained."""
    options = registry.default_options(stored.model) | dict(stored.options)
    return {key: value for key, value in options.items() if key not in TRAINING_OPTIONS}


def inherit_options(
    stored: Description,
    model: str,
    overrides: Mapping[str, Any],
    resolution: tuple[int, int] | None,
    *,
    new_head: bool,
) -> dict[str, Any]:
    """All options of `model`: the source's at `resolution`, under the name's, under `overrides`."""
    defaults = registry.default_options(model)
    inflating.check_source(stored, model)
    same_model = registry.canonical_name(model) == stored.model
    inherited = {k: v for k, v in computing_options(stored).items() if same_model or k in defaults}
    if new_head and inherited.get("pre_logits"):
        inherited["pre_logits"] = 0  # It belongs to the old classes, as in Google's fine-tuning.
    old_size = registry.size_options(stored.model)
    renamed = {k: v for k, v in registry.size_options(model).items() if old_size.get(k) != v}
    options = {**defaults, **inherited, **renamed}
    if resolution:
        options |= registry.options_at(model, options, stored.picture.resolution, resolution)
    return registry.resolve_options(model, {**options, **overrides})


def adapt(
    stored: Stored, target: Variables, options: Mapping[str, Any], *, keep_head: bool
) -> tuple[Arrays, list[str]]:
    """The arrays for the abstract variables `target`, and a report.

    An array that the result leaves out is to be initialised afresh, and the report says so.
    """
    wanted = named_leaves(target)
    before = computing_options(stored.description)
    loose = tuple(
        part
        for option, parts in _PARTS_OF_OPTION.items()
        if options.get(option) != before.get(option)
        for part in parts
    )
    if "tubelet" in options and "tubelet" not in before:
        stored, new_parts = inflating.inflate(stored, wanted, options)
        loose += new_parts
    if "decoder" in options:  # It can take fewer blocks, since it has no use for the last norm.
        spare = range(options.get("depth", 0), before.get("depth", 0))
        loose += tuple(f"params/encoder/block_{n}/" for n in spare)
    joined = {each.get("pool") == "token_and_average" for each in (options, before)}
    keep_head = keep_head and HEAD not in loose and len(joined) == 1  # Or its input is another.
    replaced: tuple[str, ...] = () if keep_head else _HEAD_AND_STATISTICS
    if not keep_head and "decoder" in options and HEAD not in loose:
        replaced = (CLASSIFIERS,)  # The rest of a decoder serves any classes.
    if options.get("pre_logits") != before.get("pre_logits"):
        replaced += ("params/pre_logits/",)
    arrays = {name: x for name, x in stored.arrays.items() if not name.startswith(replaced)}
    report = [*stored.notes, *sorted(_resize_grids(arrays, wanted, options))]

    for name in sorted(arrays.keys() & wanted.keys()):
        if arrays[name].shape != wanted[name].shape:
            raise UserError(
                f"{name} has the shape {stored.arrays[name].shape} in {stored.source}, but the "
                f"model needs {wanted[name].shape}. Leave the model's name and size unset, so that "
                "the checkpoint decides them."
            )
    dropped, fresh = stored.arrays.keys() - wanted.keys(), wanted.keys() - arrays.keys()
    faults = [
        f"{fault}: {a_few(strict)}"
        for fault, names in (
            ("lacks arrays that the model needs", fresh),
            ("holds arrays that the model has no place for", dropped),
        )
        if (strict := sorted(name for name in names if not name.startswith(loose + replaced)))
    ]
    if faults:
        raise UserError(f"{stored.source} {'. It also '.join(faults)}.")

    arrays = {name: x for name, x in arrays.items() if name in wanted}
    if dropped:
        report.append(f"Dropped: {_parts(dropped)}.")
    kernel = HEAD + "kernel"
    if initialised := {name for name in fresh if not (name.startswith(HEAD) and kernel in fresh)}:
        report.append(f"Initialised afresh: {_parts(initialised)}.")
    if kernel in fresh:
        arrays[kernel] = np.zeros(wanted[kernel].shape, np.float32)
        report.append(f"Reset the head to zeros, for {wanted[kernel].shape[-1]} classes.")
    elif arrays.keys() & {kernel, f"{CLASSIFIERS}/kernel"}:
        report.append(f"Kept the head and its {stored.description.num_classes} classes.")
    return arrays, report


def _resize_grids(
    arrays: Arrays, wanted: Mapping[str, Any], options: Mapping[str, Any]
) -> set[str]:
    """Resizes positions and Swin's bias tables in `arrays`, and says which."""
    report = set()
    for name in arrays.keys() & wanted.keys():
        old, new = arrays[name].shape[:-1], wanted[name].shape[:-1]
        is_grid = name.endswith(("positions/grid", "/relative_bias"))
        if is_grid and old != new and len(old) == len(new):
            what = "positions" if name == GRID else "positions in time"
            what = "windows' bias tables" if name.endswith("bias") else what
            method = options.get("position_resize", "bicubic")
            arrays[name] = resize_grid(arrays[name], new, method)
            before, after = ("x".join(map(str, size)) for size in (old, new))
            report.add(f"Resized the {what} from {before} to {after} ({method}).")
    return report


def _parts(names: Iterable[str]) -> str:
    """The top-level modules of `names`; the parts of the positions and of a head stay apart."""
    apart = re.compile(r"positions/\w+|head/distillation|head/classifier|encoder/block_\d+|[^/]+")
    parts = {match[0] for name in names if (match := apart.search(name, name.index("/") + 1))}
    parts -= {"head/classifier"} if "head" in parts else set()
    return ", ".join(sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(3), part)))


def log_report(source: str, model: str, report: Iterable[str]) -> None:
    log.info("\n  ".join([f"Loaded {model} from {source}.", *report]))
