"""Reads `classes.txt`: a name on each line, perhaps with its number and its colour."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.core.errors import UserError
from vit_jax.data.names import class_name
from vit_jax.io.cells import csv_rows
from vit_jax.io.files import PathLike, any_path, no_such_path
from vit_jax.io.table import MOST_TITLE_ROWS, column_name
from vit_jax.io.text_files import read_text

Colour = tuple[int, int, int]

_RGB = r"([0-9]{1,3})[ ,;]+([0-9]{1,3})[ ,;]+([0-9]{1,3})"
_HEADER_WORDS = {
    *("name", "names", "class", "classes", "label", "labels", "category", "id", "index"),
    *("r", "g", "b", "rgb", "colour", "color", "pixel", "value", "parts", "actions", "#"),
}
_LONGEST_LINE = 1000


class _Line(NamedTuple):
    name: str
    number: int | None
    colour: Colour | None

    @property
    def form(self) -> tuple[bool, bool]:
        return self.number is not None, self.colour is not None


class ClassList(NamedTuple):
    """In the order of their indices."""

    names: list[str]
    colours: list[Colour] | None
    is_numbered: bool


def given_names(labels: Sequence[str] | PathLike) -> tuple[str, ...]:
    """From a list, from "a,b,c", or from a file. Names may repeat, as ImageNet's "crane" does."""
    if isinstance(labels, os.PathLike) or (isinstance(labels, str) and _names_a_file(labels)):
        if not (file := any_path(labels)).is_file():
            raise no_such_path("file of labels", file)
        return tuple(read_classes(file, distinct=False).names)
    listed = labels.split(",") if isinstance(labels, str) else labels
    names = tuple(class_name(str(name)) for name in listed)
    if not all(names):
        raise UserError(f"Label number {names.index('') + 1} is empty. Give each class a name.")
    return names


def _names_a_file(text: str) -> bool:
    return text.lower().endswith((".txt", ".csv", ".tsv")) or os.path.isfile(text)


def read_classes(file: Path, *, distinct: bool = True) -> ClassList:
    text = read_text(file)
    texts = (class_name(line.replace('"', "")).strip(",;: ") for line in text.splitlines())
    lines = _by_columns(text, file) or _below_the_header([each for each in texts if each], file)
    if not lines:
        raise UserError(f"{file} is empty. Give the name of a class on each line.")
    if is_numbered := all(line.number is not None for line in lines):
        lines.sort(key=lambda line: line.number or 0)
        if [line.number for line in lines] != list(range(len(lines))):
            raise UserError(f"The classes of {file} must be numbered from 0, without a gap.")
        names = [re.sub(r"^[0-9]+[ ,;:]+", "", line.name) for line in lines]
    else:
        names = [line.name for line in lines]  # As in "2 wheels".
    colours = [line.colour for line in lines if line.colour]
    if colours and len(set(colours)) < len(names):
        raise UserError(f"Every class in {file} needs a colour of its own, or none may have one.")
    twice = [name for name, count in collections.Counter(names).items() if count > 1]
    if twice and distinct:
        raise UserError(f"{file} names {twice[0]!r} twice.")
    return ClassList(names, colours or None, is_numbered)


def _by_columns(text: str, file: Path) -> list[_Line] | None:
    """Of a table whose header has a column for the name and one for each of r, g and b."""
    if not re.search(r"^(?=.*\br\b)(?=.*\bg\b)(?=.*\bb\b)", text[:_LONGEST_LINE], re.I | re.M):
        return None
    rows = csv_rows(text, file)
    for index, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
        header = [column_name(cell) for cell in cells]
        names = [each for each in ("name", "class_name", "class", "label") if each in header]
        if names and {*"rgb"} <= {*header}:
            columns = [*[each for each in ("id", "index") if each in header][:1], names[0], *"rgb"]
            records = ((n, dict(zip(header, row, strict=False))) for n, row in rows[index + 1 :])
            return [_from_cells([x.get(c, "") for c in columns], n, file) for n, x in records]
    return None


def _from_cells(cells: list[str], number: int, file: Path) -> _Line:
    colour = (re.sub(r"[.,]0+$", "", cell) for cell in cells[-3:])
    line = _parse(class_name(" ".join([*cells[:-3], *colour])), file)
    if not (all(cells) and line.colour):
        raise UserError(f"{file}, line {number} needs a name, and r, g and b from 0 to 255.")
    return line


def _below_the_header(texts: list[str], file: Path) -> list[_Line]:
    """A title without a header can be told from a class only where the classes are numbered."""
    lines = [_parse(text, file) for text in texts]
    for index, text in enumerate(texts[:MOST_TITLE_ROWS]):
        is_header = set(re.split(r"[ ,;:_]+", text.lower())) <= _HEADER_WORDS and len(text) > 1
        if is_header and (index == 0 or lines[index].form != lines[-1].form):
            return lines[index + 1 :]
        if lines[index].number == 0 and all(line.number for line in lines[index + 1 :]):
            return lines[index:] if lines[0].number is None else lines
    return lines


def _parse(line: str, file: Path) -> _Line:
    if len(line) > _LONGEST_LINE:
        raise UserError(
            f"{file} has a line of over {_LONGEST_LINE:,} characters, which is no name."
        )
    name, channels = line, []
    if match := re.fullmatch(r"(.+?)[ ,;:]+#([0-9a-fA-F]{6})", line):
        name, channels = match[1], list(bytes.fromhex(match[2]))
    elif match := re.fullmatch(rf"(.+?)[ ,;:]+\(?{_RGB}\)?", line):
        name, channels = match[1], [int(each) for each in match.groups()[1:]]
    elif match := re.fullmatch(rf"{_RGB}[ ,;]+(.+)", line):
        name, channels = match[4], [int(each) for each in match.groups()[:3]]
    if max(channels, default=0) > 255:
        raise UserError(f"The colour of {name!r} in {file} has a value above 255.")
    number = re.match(r"([0-9]+)[ ,;:]+.", name)
    colour = (channels[0], channels[1], channels[2]) if channels else None
    return _Line(name, int(number[1]) if number else None, colour)
