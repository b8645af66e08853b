"""Writes a result that appears whole or not at all, and replaces another only when asked to."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few
from vit_jax.io import cloud
from vit_jax.io.files import read_json, replace_bytes, writing_to
from vit_jax.io.zips import open_zip

# A folder's files by name, or one file's content. In a bucket the last one marks it as whole.
Content = Mapping[str, bytes] | bytes

RECORD_FILE = ".written.json"  # The checksum of each file that an export consists of.
NPZ_MARK = b"vit_jax 1 "  # Starts the comment of an exported `.npz`, with its format version.
_NATIVE = ("vit_jax.json", "model.safetensors")
_LITTER = (".DS_Store", RECORD_FILE)


def json_bytes(data: Any) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()


def check_free(
    out: Path, *, is_file: bool = False, overwrite: bool | None = None, only: str | None = None
) -> None:
    """`overwrite` is None if the caller has no such option. `only` is the one file it may hold."""
    if not out.exists():
        return
    held = [each.name for each in out.iterdir()] if out.is_dir() else None
    if (held is None) != is_file:
        raise UserError(
            f"{out} exists, and is a {'folder' if is_file else 'file'}. Choose a new name."
        )
    if held != [] and not overwrite:
        cure = "" if overwrite is None else ", or add --overwrite"
        raise UserError(
            f"{out} exists. Nothing is overwritten unasked, so choose a new name{cure}."
        )
    if only and (others := sorted(set(held or ()) - {only, *_LITTER})):
        raise UserError(f"{out} holds other files ({a_few(others, 3)}). Choose a new name.")
    if held != [] and (others := _not_ours(out, held)):
        raise UserError(
            f"{out} is kept, since it is not an export as this package wrote it"
            f"{f' (see {a_few(others, 3)})' if held else ''}. Choose a new name, or delete it."
        )
    if held and cloud.is_remote(out):
        raise UserError(f"A bucket cannot replace the folder {out} at once. Choose a new name.")


def publish(out: Path, content: Content, *, overwrite: bool | None = None) -> None:
    is_file = isinstance(content, bytes)
    check = functools.partial(check_free, out, is_file=is_file, overwrite=overwrite)
    check()
    if not isinstance(content, bytes):
        record = {name: hashlib.sha256(data).hexdigest() for name, data in content.items()}
        content = {RECORD_FILE: json_bytes(record), **content}
    with writing_to(out):
        if cloud.is_remote(out):
            return _fill(out, content)
        _swap_in(out.resolve(), content, check)


def _not_ours(out: Path, held: list[str] | None) -> list[str]:
    """What cannot be shown to be just as it was exported."""
    if held is None:
        with contextlib.suppress(UserError), open_zip(out, "No archive") as opened:
            return [] if opened.comment.startswith(NPZ_MARK) else [out.name]
        return [out.name]
    if RECORD_FILE not in held and set(held) - set(_LITTER) == set(_NATIVE):  # As 0.1.0 wrote it.
        return [] if {"checksum", "arrays"} <= read_json(out / _NATIVE[0]).keys() else [_NATIVE[0]]
    record = read_json(out / RECORD_FILE) if RECORD_FILE in held else {}

    def is_recorded(name: str) -> bool:
        if name not in record or not (out / name).is_file():
            return False
        with (out / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == record[name]

    return sorted(name for name in held if name not in _LITTER and not is_recorded(name))


def _swap_in(out: Path, content: Content, check: Callable[[], None]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        draft, old = Path(scratch, "draft"), Path(scratch, "old")
        if not isinstance(content, bytes):
            draft.mkdir()  # Unlike `scratch`, with the usual permissions.
        _fill(draft, content)
        check()  # Again, since writing takes a while.
        try:
            if out.is_dir() and any(out.iterdir()):
                out.rename(old)
            os.replace(draft, out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)


def _fill(place: Path, content: Content) -> None:
    if isinstance(content, bytes):
        return replace_bytes(place, content)
    for name, data in content.items():
        replace_bytes(place / name, data)
