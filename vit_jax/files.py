"""Paths, JSON and Python files as users hand them in."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from vit_jax.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    text = os.fspath(path)
    if not text:
        raise UserError("A path is empty. Is a shell variable unset?")
    if "://" in text:
        raise UserError(f"{text} is a URL, and only local paths work. Copy or mount it first.")
    return Path(text).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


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
