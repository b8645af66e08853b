"""The two ways in which a table gives an image several classes: a list, or a column for each."""

import json
import re
from collections.abc import Collection, Sequence

from vit_jax.data.names import class_name, is_numeral

_SEPARATORS = "|;,"  # The first that occurs counts, so names may hold the later ones.
_QUOTED = re.compile(r"""'([^']*)'|("(?:[^"\\]|\\["\\/]|\\u[0-9a-fA-F]{4})*")""")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def split_cells(cells: Collection[str], *, are_tags: bool) -> dict[str, tuple[str, ...]]:
    """The names in each of a column's distinct cells, which are all split alike."""
    if all(re.fullmatch(r"(\[.*\])?", cell) for cell in cells):  # As pandas writes a list.
        return {cell: _clean(_items(cell[1:-1])) for cell in cells}
    separator = next((each for each in _SEPARATORS if any(each in cell for cell in cells)), None)
    if separator is None and not (are_tags or _spaces_separate(cells)):
        return {cell: _clean([cell]) for cell in cells}
    return {cell: _clean(cell.split(separator)) for cell in cells}


def as_flag(cell: str) -> bool | None:
    return _FLAGS.get(re.sub(r"[.,]0+$", "", cell.lower()))


def _spaces_separate(cells: Collection[str]) -> bool:
    """Unlike "golden retriever", "cat dog" is made of words that are also labels by themselves."""
    words = [cell.split() for cell in cells if " " in cell]
    return any(all(word in cells or is_numeral(word) for word in each) for each in words)


def _items(text: str) -> list[str]:
    quoted = [json.loads(double) if double else single for single, double in _QUOTED.findall(text)]
    return quoted or text.replace(",", " ").split()


def _clean(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(class_name, names)))
