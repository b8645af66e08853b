"""Reads named columns from TSV, CSV or JSON Lines."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from seq2seq.data.lines import read_lines, suffix_of, table_rows
from vit_jax.data.delimited import MOST_TITLE_ROWS, Row, column_name
from vit_jax.errors import UserError, first_line

SUFFIXES = (".tsv", ".csv", ".jsonl")

Choose = Callable[[list[str]], Sequence[str]]  # The names that there are -> those to read.
Records = Iterator[Row]


class NoColumn(UserError):
    """The message lists the columns that there are."""


def read_records(file: Path, choose: Choose, *, has_header: bool = True) -> Records:
    """Without a header, the columns are named "1", "2" and so on."""
    if suffix_of(file) == ".jsonl":
        return _from_json(file, choose)
    if not (rows := table_rows(file)):
        raise UserError(f"{file} is empty.")
    if not has_header:
        rows.insert(0, (0, [str(n + 1) for n in range(len(rows[0][1]))]))
    return _from_cells(file, rows, choose)


def _from_cells(file: Path, rows: list[Row], choose: Choose) -> Records:
    # A title above the header fills one cell.
    filled = [sum(bool(cell.strip()) for cell in cells) > 1 for _, cells in rows[:MOST_TITLE_ROWS]]
    first = filled.index(True) if any(filled) else 0
    header = [column_name(cell) for cell in rows[first][1]]
    while header and not header[-1]:
        header.pop()
    names = choose(header)
    if twice := [name for name in names if header.count(name) > 1]:
        raise UserError(f"{file} has several columns named {twice[0]!r}. Keep one.")
    columns = [header.index(name) for name in names]
    for line, cells in rows[first + 1 :]:
        if len(cells) <= max(columns) or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{file}, line {line} has {len(cells)} cell(s) where {len(header)} are expected. "
                "In a CSV, quote a text that holds the separator; in a TSV it cannot hold a tab."
            )
        yield line, [cells[column].strip() for column in columns]


def _from_json(file: Path, choose: Choose) -> Records:
    names: Sequence[str] = ()
    for line, text in enumerate(read_lines(file), 1):
        if not text.strip():
            continue
        try:
            record = {column_name(key): value for key, value in json.loads(text).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            cause = f" ({first_line(error)})" if isinstance(error, ValueError) else ""
            raise UserError(f"{file}, line {line} is not one JSON object{cause}.") from None
        names = names or choose(list(record))
        if bad := [name for name in names if not isinstance(record.get(name), str | int | float)]:
            raise UserError(
                f"{file}, line {line} has no text or number for {bad[0]!r}. Its fields are: "
                f"{', '.join(record)}."
            )
        values = (record[name] for name in names)
        yield line, [x.strip() if isinstance(x, str) else json.dumps(x) for x in values]
