"""A run on several tasks holds a model for each, and those share some of their arrays.

Each array lies in a home, which is the first part of its path: a task's name, or a shared one.
"""

from collections.abc import Mapping
from typing import Any

from vit_jax.core.errors import UserError, unknown
from vit_jax.core.trees import modules_above
from vit_jax.io.files import PathLike, any_path
from vit_jax.weights.description import Description, Stored

MARK = "#"  # As in `runs/all#cells`.
KEY = "members"  # Among a description's extras. Each has its `meaning` and its `homes`.


def split(source: PathLike) -> tuple[PathLike, str | None]:
    """The run, and the task that `source` names. A path that exists is taken as it is."""
    whole, _, name = str(source).rpartition(MARK)
    is_member = whole and not any_path(source).exists() and any_path(whole).exists()
    return (whole, name) if is_member else (source, None)


def choose(stored: Stored, name: str | None) -> Stored:
    """The model of that task, as if it had been trained alone."""
    members: Mapping[str, Any] = stored.description.extras.get(KEY, {})
    if name is None and not members:
        return stored
    if name is None:
        choices = ", ".join(f"{stored.source}{MARK}{each}" for each in members)
        raise UserError(f"This run has a model for each of its tasks. Name one: {choices}.")
    if name not in members:
        raise unknown(
            f"task of {stored.source}", name, members, "" if members else "It has only one."
        )
    arrays, homes = {}, members[name]["homes"]
    for whole, array in stored.arrays.items():
        collection, home, path = whole.split("/", 2)
        if {path, *modules_above([path])} & {*homes.get(home, ())}:
            arrays[f"{collection}/{path}"] = array
    description = Description.from_json(members[name]["meaning"])
    return Stored(
        f"{stored.source}{MARK}{name}", description, arrays, stored.notes, stored.averaged
    )
