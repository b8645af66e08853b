"""Splits text into lines the way that `wc -l` counts them, and a table's lines into cells."""

import re
from pathlib import Path

from vit_jax.data.delimited import Row, csv_rows
from vit_jax.log import log
from vit_jax.text_files import read_text

_QUOTED = re.compile('"(?:[^"]|"")*"')


def read_lines(path: Path) -> list[str]:
    return split_lines(read_text(path))


def split_lines(text: str) -> list[str]:
    """`str.splitlines` would also split at U+2028, a form feed or a stray CR within a sentence."""
    lines = text.split("\n" if "\n" in text else "\r")
    if not lines[-1]:
        lines.pop()
    # Files that were joined with `cat` keep each part's byte order mark.
    return [line.rstrip("\r").lstrip("\ufeff") for line in lines]


def table_rows(file: Path) -> list[Row]:
    """Of a TSV, unless the file is called `.csv` or has no tabs."""
    rows = [] if suffix_of(file) == ".csv" else tab_rows(file)
    return csv_rows(read_text(file), file) if all(len(cells) == 1 for _, cells in rows) else rows


def suffix_of(file: Path) -> str:
    return "." + file.name.lower().removesuffix(".gz").rpartition(".")[2]


def tab_rows(file: Path) -> list[Row]:
    """A row is a line whatever its quotes, so a stray one swallows no other."""
    rows = [(n, line.split("\t")) for n, line in enumerate(read_lines(file), 1) if line.strip()]
    with_quotes = [cell for _, cells in rows for cell in cells if '"' in cell]
    if with_quotes and all(map(_QUOTED.fullmatch, with_quotes)):
        log.info(f"{file} is quoted as spreadsheets do it, so the cells' outer quotes are dropped.")
        rows = [(n, [_unquote(cell) for cell in cells]) for n, cells in rows]
    return rows


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if '"' in cell else cell
