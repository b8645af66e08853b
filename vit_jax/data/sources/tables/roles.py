"""Tells by a table's contents which columns hold the label, the split and the group."""

import re
from collections.abc import Collection, Sequence

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.columns import NONE, Columns
from vit_jax.data.names import splits_among
from vit_jax.data.sources.tables.label_lists import as_flag
from vit_jax.io.table import Table, as_number, column_name

# Each in order of preference. Any other column is the label only if no second one could be.
LABELS = ("gold_label", "label", "class_index", "class", "class_name", "class_id", "target")
LISTS = ("labels", "classes", "tags")
_WEAK_LABELS = ("category", "tags")
_SPLITS = ("split", "set", "subset", "partition", "data_split", "dataset_split")
_NO_LABEL = re.compile(
    r"(.*_)?(id|idx|index|url|date|time|year|fold|notes?|comments?|remarks?)|unnamed.*|kfold|"
    r"width|height|photographer|licen[cs]e|time_(start|end)|"
)


def named(table: Table, columns: Columns, role: str) -> int | None:
    """The column that the user gave for `role`, or that the model was trained with."""
    if role in columns.given:
        return table.require(columns.given[role], f"columns.{role}")
    usual = column_name(columns.usual.get(role, ""))
    return table.find(usual) if usual and usual in table.names else None


def label_candidates(
    table: Table, taken: Collection[int | None], sure: Sequence[str] = (), *, values: bool = False
) -> list[int]:
    """The columns that could be the label, without any that merely repeats another.

    `sure` has more names that leave no doubt. With `values`, a label may be a number to regress on.
    """
    free = [column for column in range(len(table.names)) if column not in taken]
    order = list(dict.fromkeys((*LABELS, *sure, *_WEAK_LABELS[:1], *LISTS)))
    listed = [column for column in free if table.names[column] in order]
    listed.sort(key=lambda column: order.index(table.names[column]))
    if all(table.names[column] in _WEAK_LABELS for column in listed):
        listed += [n for n in free if n not in listed and _could_be_label(table, n, values)]
    distinct: dict[object, int] = {}
    for column in listed:
        cells = table.cells(column)
        key = column if holds_flags(cells) and len(listed) > 2 else pattern(cells)
        distinct.setdefault(key, column)
    return list(distinct.values())


def only_label(table: Table, candidates: list[int], columns: Columns, more: str = "") -> int:
    if not candidates:
        raise table.lacks("column for the label", "columns.label")
    if len(candidates) > 1 and not columns.as_released:
        names = [table.header[column] for column in candidates]
        raise UserError(
            f"Each of these columns of {table.file} could be the label: {a_few(names, 20)}. Choose "
            f"one, as in --config.columns.label={names[0]} (for `evaluate`: --columns.label).{more}"
        )
    return table.require(table.header[candidates[0]], "columns.label")  # Refuses a duplicate.


def holds_flags(cells: Sequence[str]) -> bool:
    """Mostly 0 and 1, and no other count such as a fold's. -1 and blanks are refused later."""
    filled = [cell.removeprefix("-") for cell in cells if cell]
    is_count = any(cell.isdigit() and cell not in ("0", "1") for cell in set(filled))
    return sum(as_flag(cell) is not None for cell in filled) > len(filled) / 2 and not is_count


def split_column(table: Table, columns: Columns, taken: Collection[int | None]) -> int | None:
    """By its name, or by values such as "train" and "test"."""
    if columns.is_unsplit or (columns.usual.get("split") == NONE and "split" not in columns.given):
        return None
    if (column := named(table, columns, "split")) is not None or columns.as_released:
        return table.find("split") if column is None else column
    labels = LABELS + LISTS
    free = (n for n, name in enumerate(table.names) if n not in taken and name not in labels)
    found = {pattern(table.cells(n)): n for n in free if _tells_split(table, n)}
    if len(found) > 1:
        names = [table.header[column] for column in found.values()]
        raise UserError(
            f"Each of these columns of {table.file} could be the split: {a_few(names)}. Choose "
            f"one, as in --config.columns.split={names[0]}."
        )
    return next(iter(found.values()), None)


def splits_in(table: Table, column: int) -> list[str]:
    """The split of each row."""
    cells, name = table.values(column), table.names[column]
    known = splits_among(set(cells))
    if (flagged := _flagged_split(name)) and holds_flags(cells):
        by_flag = {True: flagged, False: "test" if flagged == "train" else "train"}
        known = {x: by_flag[flag] for x in set(cells) if (flag := as_flag(x)) is not None}
    for (line, _), cell in zip(table.rows, cells, strict=True):
        if cell not in known:
            raise UserError(
                f"{table.file}, line {line}: the split {cell!r} is not train, val or test. If the "
                f"column {table.header[column]!r} does not divide the data, add "
                f"--config.columns.split={NONE}."
            )
    return [known[cell] for cell in cells]


def groups_in(table: Table, column: int | None) -> list[str] | None:
    return None if column is None else table.values(column)


def _tells_split(table: Table, column: int) -> bool:
    name, distinct = table.names[column], set(cells := table.cells(column))
    if name in _SPLITS or (_flagged_split(name) and holds_flags(cells)):
        return True
    found = splits_among(distinct) if len(distinct) <= 10 else {}
    if len(kinds := set(found.values())) > 1 and 2 * len(found) > len(distinct):
        return True
    return bool(kinds & {"train", "test"}) and 1 < len(distinct) <= 3


def _flagged_split(name: str) -> str | None:
    """The split that a yes-or-no column marks: "val" for `is_valid`."""
    bare = name.removeprefix("is_")
    return splits_among([bare]).get(bare) if name not in ("train", "valid") else None


def _could_be_label(table: Table, column: int, values: bool) -> bool:
    if _NO_LABEL.fullmatch(table.names[column]):
        return False
    distinct = set(cells := table.cells(column))
    if holds_flags(cells) or (len(table.names) == 2 and len(cells) < 10):
        return True
    are_numbers = values and all(as_number(cell) is not None for cell in distinct)
    return len(distinct) > 1 and (len(distinct) < 0.9 * len(cells) or are_numbers)


def pattern(cells: Sequence[str]) -> tuple[int, ...]:
    """The same for two columns whose values map one to one, such as an index and a name."""
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(cell, len(numbers)) for cell in cells)
