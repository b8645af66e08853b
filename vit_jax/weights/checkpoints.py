"""The checkpoint format, `checkpoints/STEP/{metadata,variables,optimizer}`, and how it is read.

`metadata` is JSON. The other two are flat dicts of named arrays, so that no Python class and no
order of fields is part of the format. Whatever is read is checked against its checksum.
A run with LoRA keeps the weights that it does not train in `checkpoints/frozen`, only once.
"""

import contextlib
import errno
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import unflatten_dict

from vit_jax.core.errors import PASSING_CODES, UserError, a_few, reason, settings_of
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.io import cloud, limits
from vit_jax.io.files import PathLike, absolute, any_path, no_such_path, read_json
from vit_jax.io.text_files import read_text
from vit_jax.layers import low_rank
from vit_jax.weights import checksums

FORMAT_VERSION = 1
FOLDER = "checkpoints"
CONFIG_FILE = "config.json"  # In the workdir.
LAUNCH_KEY = "launch"  # The one key of that file that is no config field.
BEST_FILE = "best"  # In the workdir; holds the path of the best checkpoint.
ITEMS = ("variables", "optimizer")
FROZEN = "frozen"

_NO_DAMAGE = re.compile(
    "RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|Forbidden|"
    + "|".join(["retry attempts failed", *map(os.strerror, (errno.EACCES, *PASSING_CODES))])
)

T = TypeVar("T")


class DamagedCheckpoint(UserError):
    pass


def list_checkpoints(workdir: Path) -> list[Path]:
    """Newest first, without those that are being written or deleted."""
    folder = workdir / FOLDER
    paths = {path.name: path for path in folder.iterdir()} if folder.is_dir() else {}
    whole = [name for name in paths if name.isdecimal() and marker(paths[name]).name not in paths]
    return [paths[name] for name in sorted(whole, key=int, reverse=True)]


def by_preference(workdir: Path) -> list[Path]:
    """First the one that the workdir stands for: with `use_best` its best, else its newest."""
    found, best = list_checkpoints(workdir), follow_best(workdir / BEST_FILE)
    config = workdir / CONFIG_FILE
    if best in found[1:] and config.exists() and read_json(config).get("use_best"):
        found.sort(key=lambda checkpoint: checkpoint != best)
    return found


def marker(checkpoint: Path) -> Path:
    """Exists while a checkpoint is not whole, since a bucket cannot rename a folder at once."""
    return checkpoint.parent / f"{checkpoint.name}.partial"


def is_checkpoint(path: Path) -> bool:
    return (path / "variables").is_dir() or (path.name.isdecimal() and path.parent.name == FOLDER)


def follow_best(path: Path) -> Path:
    """The checkpoint that a workdir's `best` names. Any other path stays as it is."""
    if path.name == BEST_FILE and (path.parent / FOLDER).is_dir() and path.is_file():
        return path.parent / FOLDER / read_text(path).strip().rpartition("/")[2]
    return path


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade vit-seq2seq."
        )


def seal(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`metadata` with the format's version and a checksum of both."""
    content = {**metadata, "format_version": FORMAT_VERSION}
    content.pop("checksum", None)
    return {**content, "checksum": checksums.of_json(content)}


def read_metadata(checkpoint: Path) -> dict[str, Any]:
    """`step`, `task`, `arrays`, and under `meaning` what that task's `metadata` gave."""
    with _naming_damage(checkpoint, "metadata"):
        metadata = read_json(checkpoint / "metadata" / "metadata")
    if isinstance(version := metadata.get("format_version"), int) and version > FORMAT_VERSION:
        check_version(version, checkpoint)
    if metadata != seal(metadata):
        raise _damaged(checkpoint, "its metadata fails its checksum")
    return metadata


def read_newest_sound(found: Sequence[Path], read: Callable[[Path], T]) -> T:
    for checkpoint in found[:-1]:
        try:
            return read(checkpoint)
        except DamagedCheckpoint as error:
            log.warning(f"{error} Trying the one before.")
    return read(found[-1])


def find_checkpoints(source: PathLike) -> list[Path]:
    """Those of a workdir, `by_preference`, or the one checkpoint that `source` is."""
    path = follow_best(any_path(source))
    if not path.exists():
        raise no_such_path("workdir", path)
    found = [path] if is_checkpoint(path) else by_preference(path)
    if not found:
        raise UserError(f"{path} holds no checkpoint.")
    return found


def read_variables(source: PathLike) -> Variables:
    """The variables of any task's checkpoint, or of the one that a workdir stands for, in NumPy."""
    return unflatten_dict(read_newest_sound(find_checkpoints(source), read_arrays), sep="/")


def read_arrays(checkpoint: Path) -> dict[str, np.ndarray]:
    """The model's variables by name, on the host, whatever devices they were saved from."""

    def read(folder: Path, item: str, expected: Mapping[str, Any]) -> dict[str, np.ndarray]:
        sizes = (math.prod(map(int, each["shape"])) for each in expected.values())
        limits.check_fits(folder, 4 * sum(sizes))
        how = dict.fromkeys(expected, ocp.RestoreArgs(restore_type=np.ndarray))
        arrays = restore(folder, item, how, expected)
        verify(folder, {name: checksums.of_numpy(x) for name, x in arrays.items()}, expected)
        return arrays

    with settings_of(checkpoint):
        listed = read_metadata(checkpoint)["arrays"]
        arrays = read_item(checkpoint, "variables", listed, read)
    if FROZEN not in listed:
        return arrays
    return named_leaves(low_rank.merged(unflatten_dict(arrays, sep="/")))


def read_item(
    checkpoint: Path, item: str, listed: Mapping[str, Any], read: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """With the frozen variables. `read` takes a folder, an item, and what is listed of that."""
    arrays = read(checkpoint, item, listed[item])
    if item != "variables" or FROZEN not in listed:
        return arrays
    try:
        return arrays | read(checkpoint.parent / FROZEN, FROZEN, listed[FROZEN])
    except DamagedCheckpoint as error:  # No older checkpoint would do better, and none is at fault.
        raise UserError(
            f"{checkpoint} holds LoRA's adapters, and needs the weights in "
            f"{checkpoint.parent / FROZEN}, which are missing, damaged or another run's. Copy that "
            "folder from its workdir, or from a new run with the same config."
        ) from error


def describe(array: Any) -> dict[str, Any]:
    return {"shape": list(array.shape), "dtype": array.dtype.name}


def restore(
    checkpoint: Path, item: str, how: Mapping[str, Any], expected: Mapping[str, Any]
) -> dict[str, Any]:
    # The handler and not a checkpointer, whose barrier would hang if one host's shard is damaged.
    handler = contextlib.closing(ocp.PyTreeCheckpointHandler())
    with _naming_damage(checkpoint, item), handler as reader:
        folder = epath.Path(absolute(checkpoint / item))
        arrays = reader.restore(folder, args=ocp.args.PyTreeRestore(restore_args=dict(how)))
    if other := unlike(arrays, expected):
        raise _damaged(checkpoint, f"{other[0]} is not as its metadata lists it")
    return arrays


def unlike(arrays: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    def agrees(name: str) -> bool:
        both = name in expected and hasattr(arrays.get(name), "dtype")
        return both and describe(arrays[name]).items() <= expected[name].items()

    return [name for name in sorted({*arrays, *expected}) if not agrees(name)]


def verify(checkpoint: Path, found: Mapping[str, int], expected: Mapping[str, Any]) -> None:
    if wrong := [name for name in expected if found[name] != expected[name]["checksum"]]:
        raise _damaged(checkpoint, f"wrong checksum for {a_few(wrong, 3)}")


def _damaged(checkpoint: Path, cause: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"The checkpoint {checkpoint} is damaged ({cause}).")


@contextlib.contextmanager
def _naming_damage(checkpoint: Path, item: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # orbax raises a bare Exception for a truncated file.
        cause: BaseException = error
        while cause.__cause__ and not _is_passing(cause):
            cause = cause.__cause__
        if _is_passing(cause):
            raise UserError(f"Cannot read the checkpoint {checkpoint}: {reason(cause)}.") from error
        # tensorstore names the array first, and then goes on for a page.
        said = reason(cause).partition(" in OCDBT")[0].rstrip(".")
        raise _damaged(checkpoint, f"cannot read its {item}: {said}") from error


def _is_passing(error: BaseException) -> bool:
    passing = (MemoryError, ConnectionError, TimeoutError, jax.errors.JaxRuntimeError)
    known = isinstance(error, passing) or cloud.is_network_error(error)
    return known or bool(_NO_DAMAGE.search(str(error)))
