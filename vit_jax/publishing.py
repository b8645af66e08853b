"""Writes a result that appears whole or not at all, and replaces another only when asked to."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vit_jax import cloud
from vit_jax.errors import UserError, some
from vit_jax.files import replace_bytes, writing_to

# A folder's files by name, or one file's content. In a bucket the last one marks it as whole.
Content = Mapping[str, bytes] | bytes

_EXPORTED = {
    *("model.safetensors", "vit_jax.json", "config.json", "preprocessor_config.json"),
    *("model.stablehlo", "model.json", "vocabulary.model"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", ".DS_Store"),
}


def json_bytes(data: Any) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()


def check_free(out: Path, *, is_file: bool = False, overwrite: bool | None = None) -> None:
    """`overwrite` is None for a caller that has no such option."""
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
    if others := sorted(set(held or ()) - _EXPORTED):
        raise UserError(f"{out} holds more than an export ({some(others, 3)}), so it is kept.")
    if held and cloud.is_remote(out):
        raise UserError(f"A bucket cannot replace the folder {out} at once. Choose a new name.")


def publish(out: Path, content: Content, *, overwrite: bool | None = None) -> None:
    def check() -> None:
        check_free(out, is_file=isinstance(content, bytes), overwrite=overwrite)

    check()
    with writing_to(out):
        if cloud.is_remote(out):
            return _fill(out, content)
        _swap_in(out.resolve(), content, check)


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
