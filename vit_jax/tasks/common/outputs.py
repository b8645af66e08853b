"""The files that `predict` writes for each input. None replaces another."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.io.files import PathLike, any_path, replace_bytes, writing_to


def names_of(items: Sequence[Any]) -> list[str]:
    return [x if isinstance(x, str) else f"input_{n}" for n, x in enumerate(items, 1)]


def targets_for(files: Sequence[str], out: PathLike, *endings: str) -> dict[str, list[Path]]:
    """Folders below the files' common one are kept, so that equal names stay apart."""
    paths = {file: os.path.abspath(file) for file in files}
    common = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    targets, owners = {}, dict[str, str]()
    for file, path in paths.items():
        name = os.path.splitext(os.path.relpath(path, common))[0]
        if (owner := owners.setdefault(name, file)) != file:
            raise UserError(f"{owner} and {file} would get the same file. Predict them apart.")
        targets[file] = [any_path(out) / f"{name}{ending}" for ending in endings]
        if taken := [each for each in targets[file] if each.exists()]:
            raise UserError(f"{taken[0]} exists. Nothing is overwritten, so choose another --out.")
    return targets


def save_picture(picture: Image.Image, path: Path) -> None:
    picture.save(data := io.BytesIO(), "PNG" if path.suffix == ".png" else "JPEG", quality=92)
    save_bytes(data.getvalue(), path)


def save_bytes(data: bytes, path: Path) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_bytes(path, data)
