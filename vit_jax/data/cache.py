"""Keeps what is slow to find out about a data set in files, which are mapped and not loaded."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, reason
from vit_jax.core.log import log
from vit_jax.io import cloud
from vit_jax.io.files import cache_folders, read_part, writing_to
from vit_jax.runtime import hosts

Columns = Mapping[str, np.ndarray]  # Arrays of one dimension.

LEAST_BYTES = 2**20
# File times are this coarse, so a file that is newer can change again without a new time.
CLOCK_STEP_NS = 2 * 10**9
_VERSION = 1
_INDEX = "index.json"


def cached(
    key: Any,
    build: Callable[[], Iterable[Columns]],
    *,
    is_fresh: Callable[[Columns], bool] = lambda _: True,
    always: bool = False,
) -> Columns:
    """The pieces that `build` gives, joined by name. They are never all in memory at once.

    Args:
      key: JSON data that tells this result from any other.
      build: called unless a result is stored.
      is_fresh: whether a stored result still holds, where the key cannot tell.
      always: store even a small result.
    """
    name = folder_for([_VERSION, key]).name
    local, shared = cache_folders("data")
    if shared:
        _mirror(shared / name, local / name)
    if (columns := _map(local / name)) is not None and is_fresh(columns):
        return columns

    pieces, held, size = iter(build()), [], 0
    for piece in pieces:
        held.append(piece)
        size += sum(array.nbytes for array in piece.values())
        if always or size >= LEAST_BYTES:
            columns = _store(itertools.chain(held, pieces), local / name)
            if shared and hosts.is_leader():
                _upload(local / name, shared / name)
            return columns
    names = {name for piece in held for name in piece}
    return {name: np.concatenate([p[name] for p in held if name in p]) for name in names}


def folder_for(key: Any) -> Path:
    """On this machine, for files that `publishing` writes. `key` is as for `cached`."""
    return cache_folders("data")[0] / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def check_kept(folder: Path, source: Path) -> Path:
    if not folder.exists():
        raise UserError(f"Cannot unpack {source} into {folder}. See VIT_JAX_CACHE.")
    return folder


def stamps(files: Sequence[Path]) -> list[Any]:
    """For a key: changes when any of the files, which lie in one folder, does."""
    if files and cloud.is_remote(files[0]):
        listed = cloud.filesystem().ls(str(files[0].parent), detail=True)
        versions = {cloud.SCHEME + each["name"]: each.get("generation") for each in listed}
        return [(str(file), versions.get(str(file))) for file in files]
    statuses = ((str(file.absolute()), file.stat()) for file in files)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]


def _map(folder: Path) -> Columns | None:
    try:
        return {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=(size,)))
            if size
            else np.zeros(0, dtype)
            for name, (dtype, size) in json.loads((folder / _INDEX).read_bytes())["columns"].items()
        }
    except (OSError, ValueError):  # Absent, or cut short.
        return None


def _store(pieces: Iterable[Columns], folder: Path) -> Columns:
    index: dict[str, tuple[str, int]] = {}
    with publishing(folder) as draft:
        for piece in pieces:
            for name, array in piece.items():
                with writing_to(draft), (draft / name).open("ab") as file:
                    file.write(array.tobytes())
                index[name] = (array.dtype.str, index.get(name, ("", 0))[1] + array.size)
        with writing_to(draft):
            (draft / _INDEX).write_text(json.dumps({"columns": index, "made": time.time()}))
        columns = _map(draft)
    assert columns is not None
    return columns


@contextlib.contextmanager
def publishing(folder: Path, *, replace: bool = True) -> Iterator[Path]:
    """A draft that is renamed to `folder` at the end, since several hosts may write it at once."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    except OSError as error:
        log.warning(f"Cannot cache in {folder.parent}: {reason(error)}. See VIT_JAX_CACHE.")
        draft = Path(tempfile.mkdtemp(prefix="vit-jax-"))
    try:
        yield draft
        with contextlib.suppress(OSError):
            for file in filter(Path.is_file, draft.iterdir()):
                with file.open("ab") as opened:
                    os.fsync(opened.fileno())
            if replace:
                shutil.rmtree(folder, ignore_errors=True)  # A process that has mapped it keeps it.
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _mirror(remote: Path, folder: Path) -> None:
    if not (remote / _INDEX).exists():
        shutil.rmtree(folder, ignore_errors=True)
        return
    index = read_part(str(remote / _INDEX))
    if not (folder / _INDEX).exists() or (folder / _INDEX).read_bytes() != index:
        with publishing(folder) as draft, writing_to(draft):
            for name in filter(str.isidentifier, json.loads(index)["columns"]):
                cloud.filesystem().get_file(str(remote / name), str(draft / name))
            (draft / _INDEX).write_bytes(index)


def _upload(folder: Path, remote: Path) -> None:
    try:
        for file in sorted(folder.iterdir(), key=lambda file: file.name == _INDEX):
            cloud.filesystem().put_file(str(file), str(remote / file.name))
    except Exception as error:  # Training does not depend on it.
        log.warning(f"Cannot cache in {remote}: {reason(error)}.")
