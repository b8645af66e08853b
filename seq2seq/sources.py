"""Reads a translation model or a BERT, from a workdir, a checkpoint or transformers' files."""

from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from seq2seq.bert import weights as bert_weights
from seq2seq.bert.description import FINETUNING, PRETRAINING
from seq2seq.bert.encoder import TextEncoder
from seq2seq.models import create_model
from seq2seq.translator import Description, Translator
from vit_jax.core.errors import UserError, a_few, check_count, settings_of
from vit_jax.core.log import log
from vit_jax.io.files import PathLike
from vit_jax.runtime import meshes
from vit_jax.training import checkpoints
from vit_jax.weights import native
from vit_jax.weights.sources import check_declared, find_repository
from vit_jax.weights.stored import Arrays


def load(source: PathLike, *, average: int = 1, dtype: Any = "float32") -> Any:
    """Loads a model with its vocabulary: a `Translator`, or for a BERT a `TextEncoder`.

    Args:
      source: a workdir, one of its checkpoints or an export; for a BERT also a transformers
        folder or a Hugging Face name.
      average: for translation, the mean of so many of a workdir's newest checkpoints.
      dtype: the type to compute in.
    """
    if find_repository(source) or _task_of(source) in (PRETRAINING, FINETUNING):
        if average != 1:
            raise UserError("Only a translation model's checkpoints can be averaged.")
        with settings_of(source):
            return TextEncoder.from_stored(bert_weights.read_source(source), dtype)
    description, arrays = read_source(source, average)
    size, mesh = len(description.vocabulary), meshes.create_mesh()
    model = create_model(description.model, size, dtype=dtype, **description.options)
    variables = meshes.place(unflatten_dict(arrays, sep="/"), meshes.replicated(mesh))
    return Translator(model, variables, description, mesh, average)


def read_source(source: PathLike, average: int = 1) -> tuple[Description, Arrays]:
    check_count("average", average)
    found = native.find(source)
    if average == 1:
        return checkpoints.read_newest_sound(found, _read_checkpoint)
    if average > len(found):
        raise UserError(
            f"Cannot average {average} checkpoints: {source} holds {len(found)}. "
            "The config's keep_checkpoints says how many a run keeps."
        )
    found.sort(key=lambda checkpoint: -int(checkpoint.name))
    description, total = _read_checkpoint(found[0])
    for checkpoint in found[1:average]:
        arrays = _read_checkpoint(checkpoint)[1]
        total = {name: x + arrays[name] for name, x in total.items()}
    log.info(f"Averaged the steps {a_few((each.name for each in found[:average]), 20)}.")
    return description, {name: x / average for name, x in total.items()}


def _task_of(source: PathLike) -> str:
    return checkpoints.read_newest_sound(native.find(source), native.read_metadata)["task"]


def _read_checkpoint(checkpoint: Path) -> tuple[Description, Arrays]:
    metadata = native.read_metadata(checkpoint)
    if metadata["task"] != "translation":
        raise UserError(f"{checkpoint} is of the task {metadata['task']!r}, not of translation.")
    with settings_of(checkpoint):
        known, arrays = Description.from_json(metadata["meaning"]), native.read_arrays(checkpoint)
        check_declared(str(checkpoint), known.options, arrays)
    return known, arrays
