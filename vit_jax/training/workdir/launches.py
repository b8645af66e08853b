"""`config.json`: which run a workdir holds, and whether a launch continues it."""

import dataclasses
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError, a_few
from vit_jax.io import cloud
from vit_jax.io.files import any_path, read_json, replace_text, writing_to
from vit_jax.training.task import TASKS, Task
from vit_jax.training.workdir import migrations
from vit_jax.weights import checkpoints
from vit_jax.weights.checkpoints import BEST_FILE, CONFIG_FILE, LAUNCH_KEY

METRICS_FILE = "metrics.jsonl"
PARAMETERS_FILE = "parameters.txt"
LENGTH = ("total_steps", "epochs")
SCHEDULE = (*LENGTH, "decay_type", "decay_at", "cooldown_share", "end_lr", "branch_from")


@dataclasses.dataclass(frozen=True)
class Launch:
    """What the user asked for, before anything was derived.

    Attributes:
      fields: the config, flat, as JSON data.
      recipe: the name of a shipped config; None for the user's own.
      overridden: the fields that were set on top of it.
    """

    fields: Mapping[str, Any]
    recipe: str | None = None
    overridden: tuple[str, ...] = ()

    @property
    def may_change(self) -> tuple[str, ...]:
        return TASKS.get(self.fields.get("task", ""), Task).may_change


def flat_fields(config: ConfigDict) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(flatten_dict(config.to_dict(), sep=".")))
    except TypeError as error:
        raise UserError(
            f"A config holds only numbers, text and tuples of those: {error}."
        ) from error


def as_config(fields: Mapping[str, Any]) -> ConfigDict:
    tuples = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return ConfigDict(unflatten_dict(tuples, sep="."), type_safe=False).lock()


def read_run(workdir: Path, launch: Launch) -> dict[str, Any] | None:
    """The resolved fields of the run in `workdir`, which must be the launch's, or None.

    They have the launch's length if that is greater.
    """
    if (stored := _read_stored(workdir)) is None:
        return None
    first, resolved = split_stored(stored)
    length = _longer(launch, first["fields"], resolved)
    if differences := _differences(launch, first, resolved, LENGTH if length else ()):
        raise UserError(
            f"{workdir} holds another run: {differences}. Choose another workdir, or continue that "
            f"run with --config={workdir / CONFIG_FILE} and no other field."
        )
    return resolved | length


def read_parent(workdir: Path, launch: Launch) -> dict[str, Any] | None:
    """The resolved fields of the run that the launch branches from, or None."""
    if not (workdir / CONFIG_FILE).exists() or (stored := _read_stored(workdir)) is None:
        return None
    first, resolved = split_stored(stored)
    if differences := _differences(launch, first, resolved, SCHEDULE):
        raise UserError(
            f"A branch may differ from {workdir} only in its schedule, but {differences}. To "
            "change more, start a new run with that checkpoint as init."
        )
    return resolved


def split_stored(stored: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The content of `config.json`, as the record of the first launch and the flat fields."""
    fields = {name: value for name, value in stored.items() if name != LAUNCH_KEY}
    return stored[LAUNCH_KEY], flatten_dict(fields, sep=".")


def lengthen(workdir: Path, config: ConfigDict) -> int | None:
    """Records a greater length in `config.json`, and gives the former steps. None if equal."""
    stored = read_json(workdir / CONFIG_FILE)
    if stored["total_steps"] == config.total_steps:
        return None
    _write(workdir, stored | {name: config[name] for name in LENGTH})
    return stored["total_steps"]


def resumed_fields(
    resolved: Mapping[str, Any], launch: Launch, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of the first launch, except for the few that may change.

    A field that is newer than the run takes its value from the task's `defaults`, which do what
    was done without it, and not from today's recipe.
    """
    fields = {
        name: value if name in resolved or name in launch.may_change else defaults.get(name, value)
        for name, value in launch.fields.items()
    }
    renewed = {*launch.may_change, *(k for k, v in resolved.items() if _moved(k, v, fields.get(k)))}
    return fields | {k: v for k, v in resolved.items() if k not in renewed or k not in fields}


def create(workdir: Path, launch: Launch, resolved: ConfigDict) -> None:
    """Writes `config.json`. The record of the first launch stays, so its command keeps working."""
    if read_run(workdir, launch) is not None and checkpoints.list_checkpoints(workdir):
        raise UserError(f"Another trainer has just saved in {workdir}. Run the command again.")
    record = {"format_version": checkpoints.FORMAT_VERSION, **dataclasses.asdict(launch)}
    record = (_read_stored(workdir) or {}).get(LAUNCH_KEY, record)
    _write(workdir, {**unflatten_dict(flat_fields(resolved), sep="."), LAUNCH_KEY: record})


def check_visible(workdir: Path) -> None:
    if not (workdir / CONFIG_FILE).exists():
        raise UserError(
            f"Cannot see what host 0 wrote to {workdir}. Each host saves its own shards, so the "
            "workdir must be on gs:// or a file system that all share."
        )


def _write(workdir: Path, content: Mapping[str, Any]) -> None:
    with writing_to(workdir):
        replace_text(workdir / CONFIG_FILE, json.dumps(content, indent=2) + "\n")


def _longer(
    launch: Launch, first: Mapping[str, Any], resolved: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of the length, if the user asks for a new one that is at least the run's."""
    steps, epochs = map(launch.fields.get, LENGTH)
    is_asked = launch.recipe is None or {*LENGTH} & {*launch.overridden}
    if not is_asked or (steps, epochs) == tuple(map(first.get, LENGTH)):
        return {}
    length = {}
    if steps is None and isinstance(epochs, int | float) and resolved.get("train_size"):
        steps = math.ceil(epochs * resolved["train_size"] / resolved["batch"])
        length["epochs"] = epochs
    is_longer = isinstance(steps, int) and steps >= resolved["total_steps"]
    return length | {"total_steps": steps} if is_longer else {}


def _read_stored(workdir: Path) -> dict[str, Any] | None:
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"The workdir {workdir} is a file. Name a folder.")
    if (workdir / CONFIG_FILE).exists():
        stored = read_json(workdir / CONFIG_FILE)
        if isinstance(stored.get(LAUNCH_KEY), dict):
            checkpoints.check_version(stored[LAUNCH_KEY].get("format_version"), workdir)
            return stored
    for name in (CONFIG_FILE, METRICS_FILE, checkpoints.FOLDER, PARAMETERS_FILE, BEST_FILE):
        if (workdir / name).exists() or os.path.islink(workdir / name):
            raise UserError(
                f"{workdir} holds {name} from another run or program. Choose another workdir."
            )
    return None


def _differences(
    launch: Launch, first: Mapping[str, Any], resolved: Mapping[str, Any], free: Collection[str]
) -> str:
    """In words, what makes the launch another run, apart from the fields in `free`."""
    if launch.recipe is not None and launch.recipe == first["recipe"]:
        # Only overrides count, so a run outlives a release that changes its recipe's defaults.
        names = {*launch.overridden, *first["overridden"]}
    else:
        # A field that a later release added is not a difference.
        names = {name for name in (*launch.fields, *first["fields"]) if name in resolved}
    differences, is_older = [], migrations.has_former_defaults(resolved)
    for name in sorted(names - {*launch.may_change, *free}):
        now, then = launch.fields.get(name), first["fields"].get(name)
        derived = resolved.get(name)
        same = now in (then, derived) or _same_file(now, then) or _same_file(now, derived)
        if is_older and name not in launch.overridden:
            same |= migrations.is_new_default(name, then, now)
        if not same and not _moved(name, derived, now):
            differences.append(f"{name} is {derived!r} there and {now!r} here")
    return a_few(differences, 3)


def _moved(field: str, old: object, new: object) -> bool:
    """Whether the data is gone from its old place and found at a new one. The task compares it."""
    if not (field == "dataset" and isinstance(old, str) and isinstance(new, str)):
        return False
    if old == new or not (os.path.isabs(old) or cloud.is_remote(old)):
        return False
    return not any_path(old).exists() and any_path(new).exists()


def _same_file(a: object, b: object) -> bool:
    if not (isinstance(a, str) and isinstance(b, str)):
        return False
    return os.path.realpath(os.path.expanduser(a)) == os.path.realpath(os.path.expanduser(b))
