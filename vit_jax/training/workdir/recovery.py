"""Finds the newest sound checkpoint of a run, and sets the damaged ones aside."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.io import cloud
from vit_jax.io.files import writing_to
from vit_jax.runtime import hosts
from vit_jax.training import checkpoints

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
        except checkpoints.DamagedCheckpoint as error:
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
