"""Detects what kind of source a name stands for, and reads it."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, settings_of
from vit_jax.core.fields import Count, checked
from vit_jax.data.image.preprocessing import Resolution, parse_size
from vit_jax.io import limits
from vit_jax.io.files import PathLike, any_path, is_here, no_such_path, read_json
from vit_jax.models.common.registry import is_users_own
from vit_jax.models.formats import npz, timm
from vit_jax.models.formats.converting import nearest
from vit_jax.models.formats.transformers.family import READERS
from vit_jax.weights import checkpoints, members, native
from vit_jax.weights.checkpoints import CONFIG_FILE, LAUNCH_KEY
from vit_jax.weights.description import IN_MEMORY, Arrays, Stored
from vit_jax.weights.hub import Repository

_KINDS = (
    "A source is a workdir, one of its checkpoints, an export, a Google or big_vision .npz, a "
    "transformers or timm folder, or a Hugging Face name such as google/vit-base-patch16-224."
)
_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".msgpack", ".json")


def read_source(source: PathLike, grid: Resolution | None = None, average: int = 1) -> Stored:
    """`grid` is the rows and columns of an `.npz` file's positions, if they are not square."""
    if held := IN_MEMORY.get(str(source)):
        # Copied, since training reuses the memory of the arrays that it is given.
        return dataclasses.replace(held, arrays={k: v.copy() for k, v in held.arrays.items()})
    source, member = members.split(source)
    with settings_of(source):
        is_one = checked("average", average, Count) == 1
        stored = _read(source, grid) if is_one else native.read_average(any_path(source), average)
        stored = members.choose(stored, member)
        if not is_users_own(stored.description.model):  # Its options may mean anything.
            check_declared(stored.source, stored.description.options, stored.arrays)
    return stored


def is_at_hand(source: str) -> bool:
    """Whether reading it needs no download."""
    return source in IN_MEMORY or is_here(str(members.split(source)[0]))


def check_declared(source: str, options: Mapping[str, Any], arrays: Arrays) -> None:
    """Refuses absurd sizes, since building such a model to compare its shapes would never end."""
    sizes = {name: x if isinstance(x, tuple | list) else [x] for name, x in options.items()}
    for name, values in sizes.items():
        if huge := [x for x in values if isinstance(x, int | float) and not abs(x) <= limits.SIZE]:
            raise UserError(f"{source} declares {name}={huge[0]}; the limit is {limits.SIZE:,}.")
    depths = [sum(values) for name, values in sizes.items() if name.endswith(("depth", "depths"))]
    deepest = max(depths, default=0)
    if max(deepest, 1) * options.get("cross_attends", 1) > limits.BLOCKS or deepest > len(arrays):
        raise UserError(
            f"{source} declares more blocks than it has arrays, or over {limits.BLOCKS:,}."
        )


def _read(source: PathLike, grid: Resolution | None) -> Stored:
    path = checkpoints.follow_best(any_path(source))
    if path.is_file() and path.suffix not in _OTHER_FORMATS:
        return npz.read(path, None if grid is None else parse_size(grid, "source_grid"))
    if grid is not None:
        raise UserError(f"Only an .npz file takes a source grid; {source} records its own.")
    if repository := find_repository(source):
        return _read_repository(repository)
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        raise UserError(f"{path} is not a checkpoint by itself. {_KINDS}")
    raise no_such_path("source", path, _KINDS)


def find_repository(source: PathLike) -> Repository | None:
    """If `source` is a Hugging Face name, or a folder that another library has written."""
    path = checkpoints.follow_best(any_path(source))
    if path.exists():
        is_foreign = (path / CONFIG_FILE).is_file() and not native.is_export(path)
        if not is_foreign or checkpoints.list_checkpoints(path):
            return None
        return None if LAUNCH_KEY in read_json(path / CONFIG_FILE) else Repository(str(path))
    # A slip in the name of a local folder should not be sent to the hub.
    beside = path.parent.is_dir() and any(path.parent.iterdir())
    is_hub_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if is_hub_name and path.suffix != ".npz" and not beside:
        return Repository(str(source), on_hub=True)
    return None


def _read_repository(repository: Repository) -> Stored:
    config = read_json(repository.require("config.json"))
    if "architecture" in config:
        return timm.read(repository, config)
    if (
        not isinstance(kind := config.get("model_type", config.get("_class_name")), str)
        or kind not in READERS
    ):
        like = nearest(str(kind), READERS)
        raise UserError(
            f"{repository.name} has model_type {kind!r} in its config.json, for which there is no "
            f"import table. The nearest that has one is {like!r}, as in {READERS[like].example}. "
            f"There are tables for {', '.join(sorted(READERS))}."
        )
    return READERS[kind].read(repository, config)


def _read_folder(path: Path) -> Stored:
    if native.is_export(path) or checkpoints.is_checkpoint(path):
        return native.read(path)
    if found := checkpoints.by_preference(path):
        return checkpoints.read_newest_sound(found, native.read)
    if not (path / CONFIG_FILE).exists():
        raise UserError(f"{path} holds no checkpoint. {_KINDS}")
    raise UserError(f"The run in {path} has not saved a checkpoint yet.")
