"""The checkpoint format: `checkpoints/STEP/{metadata,variables,optimizer}`, written by orbax.

`metadata` is JSON. The other two are flat dicts of named arrays, so that no Python class and no
order of fields is part of the format.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import unflatten_dict

from vit_jax.errors import UserError, first_line
from vit_jax.files import PathLike, local_path, no_such_path, read_json
from vit_jax.log import log
from vit_jax.training.step import TrainState
from vit_jax.trees import Variables, named_leaves, replace_leaves

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_ARRAYS = ("variables", "optimizer")

T = TypeVar("T")


class DamagedCheckpoint(UserError):
    pass


def list_checkpoints(workdir: Path) -> list[Path]:
    """Newest first. A save in progress has another name until it is whole."""
    steps = [path for path in (workdir / FOLDER).glob("*") if path.name.isdecimal()]
    return sorted(steps, key=lambda path: int(path.name), reverse=True)


def is_checkpoint(path: Path) -> bool:
    return (path / "variables").is_dir() or (path.name.isdecimal() and path.parent.name == FOLDER)


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade vit-seq2seq."
        )


def read_metadata(checkpoint: Path) -> dict[str, Any]:
    """`format_version`, `step`, `task`, and under `meaning` what that task's `metadata` gave."""
    with _naming_damage(checkpoint):
        metadata = read_json(checkpoint / "metadata" / "metadata")
    check_version(metadata.get("format_version"), checkpoint)
    return metadata


def read_newest_sound(found: Sequence[Path], read: Callable[[Path], T]) -> T:
    for checkpoint in found[:-1]:
        try:
            return read(checkpoint)
        except DamagedCheckpoint:
            log.warning(f"Cannot read the checkpoint {checkpoint}; trying the one before.")
    return read(found[-1])


def find_checkpoints(source: PathLike) -> list[Path]:
    """Those of a workdir, newest first, or the one checkpoint that `source` is."""
    path = local_path(source)
    if not path.exists():
        raise no_such_path("workdir", path)
    found = [path] if is_checkpoint(path) else list_checkpoints(path)
    if not found:
        raise UserError(f"{path} holds no checkpoint.")
    return found


def read_variables(source: PathLike) -> Variables:
    """The variables of any task's checkpoint, or of a workdir's newest, as NumPy arrays."""
    newest = find_checkpoints(source)[0]
    read_metadata(newest)
    return unflatten_dict(read_arrays(newest), sep="/")


def read_arrays(checkpoint: Path) -> dict[str, np.ndarray]:
    """The variables by name, on the host, whatever devices they were saved from."""
    folder = epath.Path(checkpoint.resolve() / "variables")
    with _naming_damage(checkpoint), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        names = reader.metadata(folder).tree
        as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        return reader.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))


def read_state(checkpoint: Path, abstract: TrainState) -> TrainState:
    """Sharded as `abstract` says, whatever mesh it was saved from."""
    parts = {}
    with _naming_damage(checkpoint), ocp.StandardCheckpointer() as reader:
        for item in _ARRAYS:
            tree = getattr(abstract, item)
            arrays = reader.restore(checkpoint.resolve() / item, named_leaves(tree))
            parts[item] = replace_leaves(tree, arrays)
    step = jax.device_put(np.int32(read_metadata(checkpoint)["step"]), abstract.step.sharding)
    return TrainState(step, **parts)


@contextlib.contextmanager
def _naming_damage(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # orbax raises a bare Exception for a truncated file.
        raise DamagedCheckpoint(
            f"Cannot read the checkpoint {checkpoint} ({first_line(error)}). If it is damaged, "
            f"move it out of {FOLDER}/ to go on from the one before."
        ) from error


class CheckpointWriter:
    """Saves in the background and keeps the newest few. Leaving the context waits for the last."""

    def __init__(self, workdir: Path, keep: int, task: str, meaning: dict[str, Any]) -> None:
        self._metadata = dict(format_version=FORMAT_VERSION, task=task, meaning=meaning)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            cleanup_tmp_directories=True,
        )
        # orbax needs an absolute path, and says so only after `save` has returned.
        self._manager = ocp.CheckpointManager(workdir.resolve() / FOLDER, options=options)

    def save(self, step: int, state: TrainState) -> None:
        items = {
            item: ocp.args.StandardSave(named_leaves(getattr(state, item))) for item in _ARRAYS
        }
        metadata = ocp.args.JsonSave({**self._metadata, "step": step})
        self._manager.save(step, args=ocp.args.Composite(metadata=metadata, **items), force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()
