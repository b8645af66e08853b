"""Finds and reads a data set's captions: in tables, in COCO's JSON, or in shards."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.core.log import log
from vit_jax.data.boxes.layouts.coco import as_id
from vit_jax.data.captions import examples, texts
from vit_jax.data.columns import ColumnFields, Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.media import IMAGES, is_hidden
from vit_jax.data.names import split_within
from vit_jax.data.sources.lazy import CAPTIONS, NoCaptions
from vit_jax.data.sources.packed import dataset as packed
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tables import files, inputs, roles
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.io import cells
from vit_jax.io.files import any_path, files_in, read_json
from vit_jax.io.table import Table
from vit_jax.io.text_files import read_lines, suffix_of

ROLES = ("file", "caption", "split", "group")

_LAYOUTS = (
    "Captions come from a table of file and caption, from COCO's captions_*.json, or from Parquet "
    "or WebDataset shards."
)
_FLICKR_LINE = re.compile(r"\s*+([^\t]+)#\d+ *\t(.*)")


class CaptionColumns(ColumnFields):
    file: str | None = None  # The column of the files. None: found by the table's contents.
    caption: str | None = None  # The column of the captions. None: found by its name.


def open_captions(name: Any, columns: Columns) -> Dataset:
    if not isinstance(name, str | os.PathLike) or name == "digits" or is_tfds(name):
        raise NoCaptions(f"This data set has no captions. {_LAYOUTS}")
    path, columns = locate(name, _LAYOUTS), columns.aiming_at("caption")
    found = [path] if _is_listing(path) else _listings_in(path, columns) if path.is_dir() else []
    if not found:
        if (shards := packed.read(path, columns, any_path(name))) is None:
            raise NoCaptions(f"Found no captions in {path}. {_LAYOUTS}")
        return shards
    splits = [split_within(file.stem)[0] or "all" for file in found] if found[1:] else ["all"]
    if len({*splits}) < len(found) or (found[1:] and "all" in splits):
        names = a_few(file.name for file in found)
        raise UserError(f"{path} has several files of captions: {names}. Name one as the data set.")
    rows = [_read(*each, columns) for each in zip(found, splits, strict=True)]
    return _as_dataset(path, rows)


def _as_dataset(path: Path, rows: list[tuple[inputs.Inputs, list[str]]]) -> Dataset:
    def joined(field: str) -> list[str]:
        return [x for own, _ in rows for x in getattr(own, field) or [""] * len(own.files)]

    chosen = rows[0][0].columns
    groups = joined("groups") if "group" in chosen else None
    whole = inputs.Inputs(joined("files"), joined("splits"), groups, chosen)
    lines, splits = [line for _, own in rows for line in own], {}
    for split in {*whole.splits} - {""}:
        own = whole.rows_of(split)
        splits[split] = whole.examples(own), [lines[row] for row in own]
    return examples.assemble(str(path), splits, layout="captions", columns=chosen)


def _is_listing(path: Path) -> bool:
    return suffix_of(path) in (*cells.SUFFIXES, ".txt", ".token", ".json") and path.is_file()


def _listings_in(root: Path, columns: Columns) -> list[Path]:
    """A table must have the column. Any other file must say "caption" or "token" in its name."""

    def has_captions(file: Path) -> bool:
        if suffix_of(file) not in cells.SUFFIXES:
            return bool(re.search(r"(?i)caption|\.token\b", file.name))
        with contextlib.suppress(NoCaptions):
            return _caption_column(_table(file), columns) >= 0
        return False

    folders = [each for each in (root, root / "annotations") if each.is_dir()]
    listed = (file for each in folders for file in files_in(each) if not is_hidden(file.name))
    return [file for file in listed if _is_listing(file) and has_captions(file)]


def _read(file: Path, split: str, columns: Columns) -> tuple[inputs.Inputs, list[str]]:
    caption = _caption_column(table := _table(file), columns)
    root = file.parent.parent if file.parent.name == "annotations" else file.parent
    found = inputs.read(table, split, IMAGES, Finder(root, IMAGES), columns, caption)
    if {*found.splits} == {"all"} and not columns.is_unsplit:
        found = _by_lists(found, file)
    found.columns["caption"] = table.header[caption]
    return found, [texts.as_lines(texts.in_cell(x), str(file)) for x in table.values(caption)]


def _table(file: Path) -> Table:
    if suffix_of(file) == ".json":
        return _from_coco(file)
    if suffix_of(file) in (".txt", ".token"):
        lines = [(n, line) for n, line in enumerate(read_lines(file), 1) if line.strip()]
        if any(_FLICKR_LINE.match(line) for _, line in lines[:10]):
            return _from_flickr(file, lines)
    return files.read_table(file, IMAGES, Finder(file.parent, IMAGES), CAPTIONS)


def _from_flickr(file: Path, lines: list[tuple[int, str]]) -> Table:
    found = {n: _FLICKR_LINE.match(line) for n, line in lines}
    rows = [(n, [each[1], each[2].strip()]) for n, each in found.items() if each]
    has_more_columns = all("\t" in caption for _, (_, caption) in rows)
    if odd := [n for n, each in found.items() if has_more_columns or not each]:
        raise UserError(
            f"{file}, line {odd[0]} needs a file, #, a number, a tab and a caption, and no more."
        )
    return Table.of(file, ("file", "caption"), rows)


def _from_coco(file: Path) -> Table:
    content = read_json(file)
    if not {"images", "annotations"} <= content.keys():
        raise NoCaptions(f"{file} lacks COCO's lists `images` and `annotations`. {_LAYOUTS}")
    with settings_of(file):
        names = {as_id(image["id"]): str(image["file_name"]) for image in content["images"]}
        if not any("caption" in each for each in content["annotations"]):
            raise NoCaptions(f"No annotation in {file} has a caption. Name COCO's captions_*.json.")
        rows = [
            [names[as_id(x["image_id"])], (x["caption"] or "").strip()]
            for x in content["annotations"]
        ]
        return Table.of(file, ("file", "caption"), [*enumerate(rows, 1)])


def _caption_column(table: Table, columns: Columns) -> int:
    if "caption" in columns.given and table.find(columns.given["caption"]) is None:
        raise NoCaptions(
            str(table.lacks(f"column {columns.given['caption']!r}", "columns.caption"))
        )
    if (column := roles.named(table, columns, "caption")) is not None:
        return column
    if table.names == ["1", "2"] and 2 * len({x for x in table.cells(1) if " " in x}) > len(
        table.rows
    ):
        return 1  # Labels would repeat.
    if (name := next((name for name in CAPTIONS if name in table.names), None)) is None:
        raise NoCaptions(str(table.lacks("column of captions", "columns.caption")))
    return table.require(name, "columns.caption")


def _by_lists(found: inputs.Inputs, table: Path) -> inputs.Inputs:
    """Flickr's splits: files such as `trainImages.txt` beside the table, which name the photos."""
    stems, told = [Path(file).stem for file in found.files], dict[str, str]()
    for file in files_in(table.parent):
        split = split_within(file.stem)[0]
        if split and file != table and suffix_of(file) == ".txt" and not is_hidden(file.name):
            for line in read_lines(file):
                stem = Path(line.strip()).stem
                told[stem] = "train" if told.get(stem) == "train" else split
    if not told.keys() & {*stems}:
        return found
    # Without a list of its own, training takes the photos that no list names.
    rest = "" if "train" in told.values() else "train"
    if not rest and (unlisted := {*stems} - told.keys()):
        log.info(f"{len(unlisted):,} photos are in no list of a split, and are left out.")
    return found._replace(splits=[told.get(stem, rest) for stem in stems])
