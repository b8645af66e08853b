"""Reads a BERT from any source, and fits its arrays to a model with the same or another head."""

from pathlib import Path

import flax.linen as nn
import jax

from seq2seq.bert import importing
from seq2seq.bert.description import (
    FINETUNING,
    PRETRAINING,
    Description,
    Stored,
    initial_variables,
)
from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.io.files import PathLike
from vit_jax.training import checkpoints
from vit_jax.weights import native
from vit_jax.weights.sources import check_declared, find_repository
from vit_jax.weights.stored import Arrays

_ON_TOP = ("pooler", "head", "token_head", "next_head")  # A source may lack these.


def read_source(source: PathLike) -> Stored:
    with settings_of(source):
        if repository := find_repository(source):
            stored = importing.read(repository)
        else:
            stored = checkpoints.read_newest_sound(native.find(source), _read_own)
        check_declared(stored.source, stored.description.options, stored.arrays)
    return stored


def _read_own(path: Path) -> Stored:
    metadata = native.read_metadata(path)
    if metadata["task"] not in (PRETRAINING, FINETUNING):
        raise UserError(f"{path} is of the task {metadata['task']!r}, and so is no BERT.")
    return Stored(str(path), Description.from_json(metadata["meaning"]), native.read_arrays(path))


def abstract_variables(model: nn.Module) -> Variables:
    return jax.eval_shape(lambda: initial_variables(model, jax.random.key(0)))


def adapt(stored: Stored, model: nn.Module, *, keep_head: bool) -> tuple[Arrays, list[str]]:
    """The arrays for `model`, and a report. One that is left out is to be initialised afresh."""
    wanted = named_leaves(abstract_variables(model))
    arrays = {
        name: array
        for name, array in stored.arrays.items()
        if name in wanted and (keep_head or part_of(name) != "head")
    }
    for name, array in arrays.items():
        if array.shape != wanted[name].shape:
            raise UserError(
                f"{name} has the shape {array.shape} in {stored.source}, but its config calls for "
                f"{wanted[name].shape}."
            )
    report, kept = list(stored.notes), set(map(part_of, arrays))
    for names, fault, done in (
        (stored.arrays.keys() - arrays.keys(), "has arrays that its config does not", "Dropped"),
        (wanted.keys() - arrays.keys(), "is not a whole model, and lacks", "Started afresh"),
    ):
        if inner := sorted(n for n in names if part_of(n) in kept or part_of(n) not in _ON_TOP):
            raise UserError(f"{stored.source} {fault}: {a_few(inner)}.")
        if names:
            report.append(f"{done}: {', '.join(sorted(set(map(part_of, names))))}.")
    return arrays, report


def part_of(name: str) -> str:
    return name.split("/")[1]
