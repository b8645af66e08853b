"""Splits a CSV, a TSV, a workbook or JSON lines into rows of cells."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, first_line
from vit_jax.io import limits
from vit_jax.io.text_files import read_bytes, read_text, split_lines, suffix_of
from vit_jax.io.zips import open_zip, unpacked_size

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".jsonl", *WORKBOOKS)
NO_VALUE = "#NULL!"  # For a field that a JSON record lacks, as a spreadsheet would show it.

Row = tuple[int, list[str]]  # A line number and its cells.

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))


def read_rows(file: Path) -> tuple[list[Row], bool]:
    """The rows that are not blank, and whether commas or semicolons divide them."""
    if suffix_of(file) in WORKBOOKS:
        return _filled(_from_workbook(file)), False
    text = read_text(file)
    if suffix_of(file) == ".jsonl":
        return _filled(_from_json(text, file)), False
    separator = _separator(text)
    if separator == "\t" or (suffix_of(file) != ".csv" and _lines_with("\t", text) > 1):
        return _from_tabs(text), False
    return csv_rows(text, file), True


def csv_rows(text: str, file: Path) -> list[Row]:
    try:
        return [(line, [x.strip() for x in row]) for line, row in _quoted(text, _separator(text))]
    except csv.Error as error:
        raise UserError(f"{file}, {error}. Is a quote left open?") from error


def _separator(text: str) -> str:
    return max("\t,;", key=lambda each: _lines_with(each, text))


def _lines_with(separator: str, text: str) -> int:
    """How many of the first hundred lines have `separator` outside of quoted cells."""
    bare = re.sub(r'(?<![^\n\r\t,; ])(?:"[^"]*")+(?![^\n\r\t,;])', "", text[: 2**17])
    return sum(separator in line for line in bare.splitlines()[:100])


def _quoted(text: str, separator: str) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error
    return _filled(iter(rows))


def _from_tabs(text: str) -> list[Row]:
    """A row is a line whatever its quotes, so that a stray one swallows no other line.

    Quotes count where they are all a spreadsheet's, or where only they make the rows even.
    """
    rows = _filled((n, line.split("\t")) for n, line in enumerate(split_lines(text), 1))
    if '"' not in text:
        return rows
    if all(_is_quoted(cell) for _, cells in rows for cell in cells if '"' in cell):
        return [(n, [x[1:-1].replace('""', '"') if '"' in x else x for x in r]) for n, r in rows]
    try:
        return rows if _are_even(rows) or not _are_even(other := _quoted(text, "\t")) else other
    except csv.Error:
        return rows


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _are_even(rows: list[Row]) -> bool:
    """Whether all rows have equally many cells, apart from a title above them."""
    widths = [len(cells) for _, cells in rows]
    return len(set(widths[next((n for n, x in enumerate(widths) if x > 1), 0) :])) == 1


def _from_json(text: str, file: Path) -> Iterator[Row]:
    """The first record's fields make the header. Those of a nested object count as its own."""
    names: list[str] = []
    for line, content in enumerate(split_lines(text), 1):
        if not content.strip():
            continue
        try:
            record: dict[str, Any] = {}
            for name, value in json.loads(content).items():
                record |= value if isinstance(value, dict) else {name: value}
            values = {k.lower(): _as_text(v) for k, v in record.items() if v is not None}
        except (ValueError, AttributeError, RecursionError) as error:
            cause = f" ({first_line(error)})" if isinstance(error, ValueError) else ""
            raise UserError(f"{file}, line {line} is not one JSON object{cause}.") from None
        if not names:
            yield 0, (names := list(record))
        yield line, [values.get(name.lower(), NO_VALUE) for name in names]


def _from_workbook(file: Path) -> Iterator[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    data = read_bytes(file)
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with open_zip(file, f"Cannot read the workbook {file}", content=data) as opened:
                limits.check_unpacked(file, unpacked_size(opened), len(data))
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {x: book.get_sheet_by_name(x).to_python(False) for x in book.sheet_names}
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Cannot read the workbook {file}: {first_line(error)}.") from error
    tables = {name: rows for name, rows in sheets.items() if len(rows) > 1 and len(rows[0]) > 1}
    if len(tables) > 1:
        raise UserError(
            f"{file} has a table on each of the sheets {a_few(tables)}. Save each that you need as "
            "a file of its own, such as train.xlsx and test.xlsx."
        )
    for line, cells in enumerate(next(iter((tables or sheets).values()), []), 1):
        yield line, [_as_text(int(x) if isinstance(x, float) and x % 1 == 0 else x) for x in cells]


def _as_text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value).strip()


def _filled(rows: Iterator[Row]) -> list[Row]:
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]
