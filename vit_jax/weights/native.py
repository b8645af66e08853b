"""This package's own weights: a checkpoint, or the small folder of a model without its run.

In that folder `model.safetensors` holds the arrays under a checkpoint's names, and `vit_jax.json`
what a checkpoint's metadata says of them.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.core.log import log
from vit_jax.io.files import read_json
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.weights import checkpoints, checksums, scaled, tensors
from vit_jax.weights.description import Arrays, Description, Stored

METADATA_FILE = "vit_jax.json"


def is_export(path: Path) -> bool:
    return (path / METADATA_FILE).exists()


def read_metadata(path: Path) -> dict[str, Any]:
    """It has the `task`, and that task's `meaning`."""
    if not is_export(path):
        return {"task": None} | checkpoints.read_metadata(path)
    metadata = read_json(path / METADATA_FILE)
    checkpoints.check_version(metadata.get("format_version"), path)
    if metadata != checkpoints.seal(metadata):
        raise UserError(f"{path / METADATA_FILE} is damaged or edited: it fails its checksum.")
    return {"task": None} | metadata


def read(path: Path) -> Stored:
    """An export, or one checkpoint."""
    metadata = read_metadata(path)
    if not {"model", "options"} <= metadata["meaning"].keys():
        raise UserError(
            f"{path} is of the task {metadata['task']!r}, which does not describe its model. Build "
            "that task on vit_jax.ModelTask, or take the arrays with vit_jax.read_variables."
        )
    description = Description.from_json({"task": metadata["task"], **metadata["meaning"]})
    config = path.parent.parent / checkpoints.CONFIG_FILE
    if not (description.memory or is_export(path)) and config.exists():
        is_holdout = read_json(config).get("eval_split") == "holdout"
        description = description.replace(kept_a_holdout=is_holdout)
    return Stored(str(path), description, read_arrays(path))


def read_average(workdir: Path, count: int) -> Stored:
    """The mean of the newest `count` checkpoints."""
    found = checkpoints.list_checkpoints(workdir)
    if count > len(found):
        raise UserError(
            f"Cannot average {count} checkpoints: {workdir} holds {len(found)}. "
            "The config's keep_checkpoints says how many a run keeps."
        )
    total = (newest := read(found[0])).arrays
    for arrays in map(read_arrays, found[1:count]):
        total = {name: x + arrays[name] for name, x in total.items()}
    log.info(f"Averaged the steps {a_few((each.name for each in found[:count]), 20)}.")
    mean = {name: (x / count).astype(x.dtype) for name, x in total.items()}
    return dataclasses.replace(newest, arrays=mean, averaged=count)


def read_arrays(path: Path) -> Arrays:
    if not is_export(path):
        return checkpoints.read_arrays(path)
    arrays = tensors.read(file := path / tensors.FILE)
    with settings_of(path):
        found, expected = _list(arrays), dict(read_metadata(path)["arrays"])
    if wrong := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
        raise UserError(f"{file} is damaged: wrong checksum for {a_few(wrong, 3)}.")
    return scaled.multiplied(arrays)


def pack(meaning: Mapping[str, Any], arrays: Arrays, **more: object) -> Content:
    metadata = checkpoints.seal({"meaning": meaning, "arrays": _list(arrays), **more})
    return {tensors.FILE: tensors.pack(arrays), METADATA_FILE: json_bytes(metadata)}


def _list(arrays: Arrays) -> dict[str, object]:
    return {
        name: {**checkpoints.describe(array), "checksum": checksums.of_numpy(array)}
        for name, array in arrays.items()
    }
