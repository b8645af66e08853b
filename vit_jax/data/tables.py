"""Reads CSV and TSV tables of file and label."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vit_jax import cloud
from vit_jax.data import label_lists, video_lists
from vit_jax.data.dataset import Dataset, Names, class_name, is_numeral, split_name
from vit_jax.data.delimited import MOST_TITLE_ROWS, Row, column_name, csv_rows
from vit_jax.data.media import Media, is_hidden
from vit_jax.data.video_lists import Finder
from vit_jax.errors import UserError, some
from vit_jax.files import files_in
from vit_jax.text_files import read_text

SUFFIXES = (".csv", ".tsv")

# In order of preference.
_FILE_COLUMNS = (
    "file",
    "filename",
    "file_name",
    "path",
    "filepath",
    "file_path",
    "image",
    "image_path",
    "image_name",
    "video",
    "video_path",
    "video_name",
    "video_id",
    "youtube_id",
    "audio",
    "audio_path",
)
_LABEL_COLUMNS = ("label", "class_index", "class", "class_name", "category", "target")
_LIST_COLUMNS = ("labels", "classes", "tags")


class NoColumns(UserError):
    """The table is about something else than files and labels."""


class _Columns(NamedTuple):
    """Without a `label` column, `flags` has one for each class. `header` names `label`."""

    width: int
    file: int
    label: int | None
    split: int | None = None
    header: str = "label"
    flags: Mapping[int, str] = {}


def read_folder(root: Path, media: Media) -> Dataset | None:
    """None unless `root` has tables named after splits, or `labels.csv` or `metadata.csv`."""
    tables = _tables_in(root)
    named = {split: path for path in tables if (split := split_name(path.stem))}
    whole = [path for path in tables if path.stem.lower() in ("labels", "metadata")]
    if named or whole:
        return read(named or {"all": whole[0]}, str(root), media)
    return None


def read_only_table(root: Path, media: Media) -> Dataset | None:
    tables = _tables_in(root)
    return read({"all": tables[0]}, str(root), media) if len(tables) == 1 else None


def read(tables: Mapping[str, Path], name: str, media: Media) -> Dataset:
    """From a table for each split. A `split` column overrides the split of its table."""
    find = video_lists.finder(next(iter(tables.values())).parent, media)
    parsed = {split: _parse(table, media, find) for split, table in tables.items()}
    by_id = find if media.frames else None
    lists = {columns.header for columns, _ in parsed.values()} & set(_LIST_COLUMNS)
    rows = [
        (file, label, split or own)
        for own, table in tables.items()
        for file, label, split in _examples(table, *parsed[own], by_id, may_split=own == "all")
    ]
    cells = {label for _, label, _ in rows if isinstance(label, str)}
    listed = label_lists.split_cells(cells, are_tags="tags" in lists) if lists else {}
    names = [listed.get(x, (x,)) if isinstance(x, str) else x for _, x, _ in rows]
    indices = {label: _as_index(label) for label in set().union(*names)}
    if not indices:
        raise UserError(f"No row of {name} has a label.")
    if max(map(len, names)) == 1 and not all(names):
        raise UserError(
            f"{name} has no row with several labels, but {rows[names.index(())][0]} has none. If "
            "every example needs one, name the column `label` to find the line."
        )
    numbered = all(map(is_numeral, indices.values()))
    splits: dict[str, tuple[list[str], list[tuple[str, ...]]]] = {}
    for (file, _, split), row in zip(rows, names, strict=True):
        files, labels = splits.setdefault(split, ([], []))
        files.append(file)
        labels.append(tuple(dict.fromkeys(indices[each] if numbered else each for each in row)))
    return Dataset.from_names(name, splits)


def _as_index(label: str) -> str:
    """Spreadsheets and pandas write 5 as "5.0" or "005"."""
    match = re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", label)
    return match[1] if match else label


def _tables_in(root: Path) -> list[Path]:
    paths = files_in(root)
    return [path for path in paths if path.suffix.lower() in SUFFIXES and not is_hidden(path.name)]


def _examples(
    table: Path, columns: _Columns, rows: list[Row], by_id: Finder | None, *, may_split: bool
) -> Iterator[tuple[str, Names, str | None]]:
    """The file, its label's cell or its flagged classes, and its split if the row tells that."""
    if not rows:
        raise UserError(f"{table} has a header but no rows.")
    # Without a split column, files that all lie in train/, test/ and the like keep those splits.
    tops = [re.split(r"[/\\]", "".join(cells[columns.file :][:1]))[0] for _, cells in rows]
    folders = [split_name(top) for top in tops]
    is_file = _file_test(table.parent)
    by_folder = may_split and all(folders) and len(set(folders)) > 1
    for (line, cells), folder in zip(rows, folders, strict=True):
        where = f"{table}, line {line}"
        if any(cells[columns.width :]):
            raise UserError(
                f"{where} has {len(cells)} cells where {columns.width} are expected. "
                "Put a value that holds the separator in double quotes."
            )
        cells += [""] * (columns.width - len(cells))
        file, label = cells[columns.file], _label(cells, columns, where)
        if not file or (label == "" and columns.header not in _LIST_COLUMNS):
            raise UserError(f"{where} has no {'label' if file else 'file'}.")
        split = folder if by_folder else None
        if columns.split is not None and not (split := split_name(cells[columns.split])):
            raise UserError(
                f"{where}: the split {cells[columns.split]!r} is not train, val or test."
            )
        if not (path := _locate(table, file, is_file) or (by_id and by_id(file))):
            raise UserError(f"{where}: there is no file {file!r}. Paths are relative to the table.")
        yield path, label, split


def _label(cells: list[str], columns: _Columns, where: str) -> Names:
    if columns.label is not None:
        return class_name(cells[columns.label])
    flags = {name: label_lists.as_flag(cells[column]) for column, name in columns.flags.items()}
    if unclear := [name for name, flag in flags.items() if flag is None]:
        raise UserError(f"{where}: the cell of the class {unclear[0]!r} is neither 0 nor 1.")
    return tuple(name for name, flag in flags.items() if flag)


def _file_test(root: Path) -> Callable[[str], bool]:
    """In a bucket one listing answers for all files, where each would take a request."""
    if cloud.is_remote(root):
        return {f"{root}/{name}" for name in cloud.files_below(root)}.__contains__
    return os.path.isfile


def _locate(table: Path, file: str, is_file: Callable[[str], bool]) -> str | None:
    for folder in (table.parent, table.parent / "images", table.parent / table.stem):
        # Windows' separator, and accents as macOS or any other system spells them.
        forms = (unicodedata.normalize(form, file.replace("\\", "/")) for form in ("NFC", "NFD"))
        for name in dict.fromkeys([file, file.replace("\\", "/"), *forms]):
            if is_file(str(folder / name)):
                return str(folder / name)
    return None


def _parse(table: Path, media: Media, find: Finder) -> tuple[_Columns, list[Row]]:
    """Finds the separator and the header, which may stand below a title or be missing."""
    text = read_text(table)
    if spaced := video_lists.spaced_rows(text, media):
        return _Columns(2, file=0, label=1), spaced
    rows = csv_rows(text, table)
    if not rows:
        raise UserError(f"{table} is empty.")

    for number, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
        header = [column_name(cell) for cell in cells]
        file, split = _column(header, _FILE_COLUMNS), _column(header, ("split",))
        label, below = _column(header, (*_LABEL_COLUMNS, *_LIST_COLUMNS)), rows[number + 1 :]
        if file is not None and label is not None:
            if header[file] == "youtube_id":
                below = video_lists.downloaded(table, header, below, find)
            return _Columns(len(header), file, label, split, header[label]), below
        if file is not None and (flags := label_lists.flag_columns(cells, [r for _, r in below])):
            return _Columns(len(header), file, None, split, flags=flags), below
    first = rows[0][1]
    if len(first) == 2 and (
        first[0].lower().endswith(media.suffixes) or (media.frames and find(first[0]))
    ):
        return _Columns(2, file=0, label=1), rows
    raise NoColumns(
        f"{table} needs a header with a file column ({some(_FILE_COLUMNS, 4)}) and a label column "
        f"({some(_LABEL_COLUMNS, 3)}), or else a column of 0 and 1 for each class. Its first row "
        f"is: {some(first, 8)}."
    )


def _column(header: list[str], names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)
