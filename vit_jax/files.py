"""Paths, JSON and Python files as users hand them in."""

import gzip
import importlib.util
import json
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from vit_jax.errors import UserError, unknown

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    text = os.fspath(path)
    if not text:
        raise UserError("A path is empty. Is a shell variable unset?")
    if "://" in text:
        raise UserError(f"{text} is a URL, and only local paths work. Copy or mount it first.")
    return Path(text).expanduser()


def no_such_path(kind: str, path: Path, hint: str = "", also: tuple[str, ...] = ()) -> UserError:
    """The error for a missing path, which suggests the nearest beside it or in `also`."""
    beside = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
    hint = f"There is no such file or folder. {hint}".strip()
    return unknown(kind, str(path), [*also, *beside], hint)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name} is not UTF-8 text (line {line}: {error.reason}). Save it as UTF-8."
        ) from error
    if text.count("\0") > len(text) / 4:  # UTF-16 without its mark can be valid UTF-8.
        raise UserError(f"{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    return text


def replace_text(path: Path, text: str) -> None:
    """Leaves the old file or the new one, wherever the process is killed."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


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
