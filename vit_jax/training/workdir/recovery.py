"""Restores a run's newest sound checkpoint, and sets the damaged ones aside."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import orbax.checkpoint as ocp

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.core.trees import named_leaves, replace_leaves
from vit_jax.io import cloud
from vit_jax.io.files import writing_to
from vit_jax.runtime import hosts, meshes
from vit_jax.training.stacking import stack_named, unstack_named
from vit_jax.training.step import TrainState
from vit_jax.weights import checkpoints, checksums
from vit_jax.weights.checkpoints import DamagedCheckpoint

DAMAGED_FOLDER = "damaged"

T = TypeVar("T")


def resume(workdir: Path, first_save: int, read: Callable[[Path], T]) -> T | None:
    """What `read` gives for the newest checkpoint that is sound. All hosts must call it.

    None means that the run starts from step 0: it has no checkpoint, or only a damaged one from no
    later than `first_save`. If more would be lost, that is left for the user to decide.
    """
    steps = hosts.on_leader(lambda: [each.name for each in checkpoints.list_checkpoints(workdir)])
    damage: dict[Path, str] = {}
    result = None
    for step in steps:
        checkpoint = workdir / checkpoints.FOLDER / step
        try:
            result = read(checkpoint)
            break
        except DamagedCheckpoint as error:
            damage[checkpoint] = str(error)
    if result is None and steps and int(steps[0]) > first_save:
        raise UserError(
            f"{' '.join(damage.values())} No sound one is left. Restore one from a copy, or move "
            f"{workdir / checkpoints.FOLDER} away to train from the start."
        )
    hosts.on_leader(lambda: set_aside(workdir, damage))
    return result


def set_aside(workdir: Path, damage: Mapping[Path, str]) -> None:
    """`damage` has the message for each checkpoint."""
    folder = workdir / DAMAGED_FOLDER
    for checkpoint, message in damage.items():
        names = (checkpoint.name + (f".{n}" if n else "") for n in itertools.count())
        place = next(folder / name for name in names if not (folder / name).exists())
        with writing_to(workdir):
            if cloud.is_remote(workdir):
                cloud.filesystem().mv(str(checkpoint), str(place), recursive=True)
            else:
                folder.mkdir(exist_ok=True)
                checkpoint.rename(place)
        log.warning(f"{message} It is now in {place}, and the run does without it.")


def read_state(checkpoint: Path, abstract: TrainState) -> TrainState:
    """Sharded as `abstract` says, whatever mesh it was saved from. All hosts must call it."""
    metadata = hosts.everywhere(lambda: checkpoints.read_metadata(checkpoint), DamagedCheckpoint)
    parts = {
        item: _read_item(checkpoint, item, getattr(abstract, item), metadata["arrays"])
        for item in checkpoints.ITEMS
    }
    return TrainState(meshes.place(np.int32(metadata["step"]), abstract.step.sharding), **parts)


def _read_item(checkpoint: Path, item: str, abstract: Any, listed: Mapping[str, Any]) -> Any:
    wanted = unstack_named(named_leaves(abstract))
    frozen = listed.get(checkpoints.FROZEN, {}) if item == "variables" else {}
    if other := checkpoints.unlike(wanted, listed[item] | frozen):
        raise UserError(
            f"{checkpoint} is of another model than the code now builds: they differ in "
            f"{a_few(other, 3)}. Restore the model's code, or choose another workdir."
        )

    def read(folder: Path, item: str, expected: Mapping[str, Any]) -> dict[str, Any]:
        how = {name: ocp.ArrayRestoreArgs(sharding=wanted[name].sharding) for name in expected}
        arrays = hosts.everywhere(
            lambda: checkpoints.restore(folder, item, how, expected), DamagedCheckpoint
        )
        found = {name: each.checksum for name, each in checksums.summarise(arrays).items()}
        hosts.everywhere(lambda: checkpoints.verify(folder, found, expected), DamagedCheckpoint)
        return arrays

    arrays = checkpoints.read_item(checkpoint, item, listed, read)
    return replace_leaves(abstract, stack_named(arrays, named_leaves(abstract)))
