"""Paths, JSON and Python files as users hand them in."""

import contextlib
import importlib.util
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from vit_jax.core.errors import UserError, reason, unknown
from vit_jax.io import cloud, limits

PathLike = str | os.PathLike[str]


def any_path(path: PathLike) -> Path:
    """A local path, or one on gs://."""
    return cloud.remote_path(os.fspath(path)) if cloud.is_remote(path) else local_path(path)


def local_path(path: PathLike) -> Path:
    text = os.fspath(path)
    if not text:
        raise UserError("A path is empty. Is a shell variable unset?")
    if "://" in text:
        raise UserError(
            f"{text} is a URL. Only gs:// works, for workdirs, data and weights. Copy or mount it."
        )
    return Path(text).expanduser()


def is_here(path: str) -> bool:
    """Whether it exists on this machine. Asks no server."""
    return "://" not in path and local_path(path).exists()


def absolute(path: PathLike) -> str:
    return os.fspath(path) if cloud.is_remote(path) else str(local_path(path).absolute())


def files_in(folder: Path) -> list[Path]:
    return _entries(folder, folders=False)


def folders_in(folder: Path) -> list[Path]:
    return _entries(folder, folders=True)


def _entries(folder: Path, *, folders: bool) -> list[Path]:
    if cloud.is_remote(folder):
        return sorted(path for path, is_folder in cloud.list_folder(folder) if is_folder == folders)
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() == folders)


def no_such_path(kind: str, path: Path, hint: str = "", also: tuple[str, ...] = ()) -> UserError:
    """The error for a missing path, which suggests the nearest beside it or in `also`."""
    beside = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
    hint = f"There is no such file or folder. {hint}".strip()
    return unknown(kind, str(path), [*also, *beside], hint)


def parse_json(path: Path, most_bytes: int = limits.JSON_BYTES) -> Any:
    try:
        if size_of(path) > most_bytes:
            raise ValueError(f"it has over {most_bytes:,} bytes.")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def as_json(value: Any) -> Any:
    """With lists for arrays, and None for a number that is not finite, since JSON has no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def size_of(path: Path) -> int:
    return cloud.filesystem().size(str(path)) if cloud.is_remote(path) else path.stat().st_size


def open_bytes(path: PathLike) -> Any:
    """To read, locally or from a bucket."""
    return (cloud.filesystem().open if cloud.is_remote(path) else open)(os.fspath(path), "rb")


def read_part(file: str, start: int = 0, stop: int | None = None) -> bytes:
    """Bytes as they are; from a bucket, in one request."""
    try:
        if cloud.is_remote(file):
            return cloud.filesystem().cat_file(file, start or None, stop)
        with open(file, "rb", buffering=0) as stream:
            stream.seek(start)
            return stream.read(-1 if stop is None else stop - start)
    except Exception as error:
        if not (isinstance(error, OSError) or cloud.is_network_error(error)):
            raise
        raise UserError(f"Cannot read {file}: {reason(error)}.") from error


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, data: bytes) -> None:
    """Leaves the old file or the new one, wherever the process is killed."""
    if cloud.is_remote(path):  # An object appears whole or not at all.
        cloud.filesystem().pipe_file(str(path), data)
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def writing_to(folder: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    """Turns a full disk and the like into a clear error."""
    try:
        yield
    except Exception as error:
        expected = isinstance(error, errors) or cloud.is_network_error(error)
        if isinstance(error, UserError) or not expected:
            raise
        raise UserError(
            f"Cannot write to {folder}: {reason(error)}. Nothing that was saved before is harmed: "
            "mend this and run the same command again."
        ) from error


def run_python_file(path: Path) -> ModuleType:
    """Runs a user's file as a script would be: it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def cache_folders(kind: str) -> tuple[Path, Path | None]:
    """The local one, and one on gs:// that outlives a preempted machine."""
    chosen = os.environ.get("VIT_JAX_CACHE", "")
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    if cloud.is_remote(chosen):
        return local_path(home) / "vit_jax" / kind, any_path(chosen) / kind
    return (local_path(chosen) if chosen else local_path(home) / "vit_jax") / kind, None
