"""This package's own weights: a checkpoint, or the small folder of a model without its run.

In that folder `model.safetensors` holds the arrays under a checkpoint's names, and `vit_jax.json`
what a checkpoint's metadata says of them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.io.files import PathLike, any_path, read_json
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.training import checkpoints, checksums
from vit_jax.weights import tensors
from vit_jax.weights.stored import Arrays

METADATA_FILE = "vit_jax.json"


def is_export(path: Path) -> bool:
    return (path / METADATA_FILE).exists()


def find(source: PathLike) -> list[Path]:
    """The export that `source` is, or else its checkpoints, the preferred one first."""
    return [path] if is_export(path := any_path(source)) else checkpoints.find_checkpoints(source)


def read_metadata(path: Path) -> dict[str, Any]:
    """It has the `task`, and that task's `meaning`."""
    if not is_export(path):
        return {"task": None} | checkpoints.read_metadata(path)
    metadata = read_json(path / METADATA_FILE)
    checkpoints.check_version(metadata.get("format_version"), path)
    if metadata != checkpoints.seal(metadata):
        raise UserError(f"{path / METADATA_FILE} is damaged or edited: it fails its checksum.")
    return {"task": "classification"} | metadata  # That of an image model is not stated.


def read_arrays(path: Path) -> Arrays:
    if not is_export(path):
        return checkpoints.read_arrays(path)
    arrays = tensors.read(file := path / tensors.FILE)
    with settings_of(path):
        found, expected = _list(arrays), dict(read_metadata(path)["arrays"])
    if wrong := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
        raise UserError(f"{file} is damaged: wrong checksum for {a_few(wrong, 3)}.")
    return arrays


def pack(meaning: Mapping[str, Any], arrays: Arrays, **more: object) -> Content:
    metadata = checkpoints.seal({"meaning": meaning, "arrays": _list(arrays), **more})
    return {tensors.FILE: tensors.pack(arrays), METADATA_FILE: json_bytes(metadata)}


def _list(arrays: Arrays) -> dict[str, object]:
    return {
        name: {**checkpoints.describe(array), "checksum": checksums.of_numpy(array)}
        for name, array in arrays.items()
    }
