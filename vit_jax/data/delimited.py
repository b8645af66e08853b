"""Splits the text of a CSV or TSV into rows of cells."""

import csv
import io
import re
from pathlib import Path

from vit_jax import limits
from vit_jax.errors import UserError

MOST_TITLE_ROWS = 10  # That may stand above a header.

Row = tuple[int, list[str]]  # A line number and its cells.

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))


def column_name(text: object) -> str:
    """Case, spaces and hyphens do not count."""
    return re.sub(r"[\s_-]+", "_", str(text).strip().lower())


def csv_rows(text: str, table: Path) -> list[Row]:
    """Those that are not blank, each with its line number. It finds the separator."""
    separator = max("\t,;", key=lambda each: _lines_with(each, text))
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{table}, line {line}: {error}. Is a quote left open?") from error
    return rows


def _lines_with(separator: str, text: str) -> int:
    """Outside of quoted cells."""
    bare = re.sub(r'"[^"]*"', "", text[: 2**17])
    return sum(separator in line for line in bare.splitlines()[:100])
