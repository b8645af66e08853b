"""Splits text into lines the way that `wc -l` counts them."""

from pathlib import Path

from vit_jax.files import read_text


def read_lines(path: Path) -> list[str]:
    return split_lines(read_text(path))


def split_lines(text: str) -> list[str]:
    """`str.splitlines` would also split at U+2028, a form feed or a stray CR within a sentence."""
    lines = text.split("\n" if "\n" in text else "\r")
    if not lines[-1]:
        lines.pop()
    # Files that were joined with `cat` keep each part's byte order mark.
    return [line.rstrip("\r").lstrip("\ufeff") for line in lines]
