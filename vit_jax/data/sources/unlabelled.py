"""Reads a folder or a table for its files alone."""

from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.columns import NONE, Columns
from vit_jax.data.dataset import Dataset, ListedExamples
from vit_jax.data.media import Media
from vit_jax.data.names import splits_among
from vit_jax.data.sources.listing import list_examples
from vit_jax.data.sources.tables import files, inputs
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.text_files import suffix_of


def read(path: Path, media: Media, columns: Columns) -> Dataset | None:
    """None if it is neither, or holds no such file."""
    if path.is_dir():
        return _read_folder(path, media, columns)
    if suffix_of(path) not in SUFFIXES:
        return None
    table = files.read_table(path, media, find := Finder(path.parent, media))
    found = inputs.read(table, "all", media, find, columns)
    splits = {split: found.examples(found.rows_of(split)) for split in dict.fromkeys(found.splits)}
    return Dataset(str(path), splits, (), layout="table", columns=found.columns)


def _read_folder(root: Path, media: Media, columns: Columns) -> Dataset | None:
    """Every file at any depth. Those below a folder such as `val` or `test` are of that split."""
    if not (listing := list_examples(root, media, has_classes=False)).runs:
        return None
    if "group" in columns.given:
        raise UserError(f"columns.group needs labels or a table, and {root} is read without.")
    names = {part for run in listing.runs for part in run.parts}
    kinds = {} if columns.is_unsplit else splits_among(names)
    places: dict[str, list[np.ndarray]] = {}
    for parts, start, stop in listing.runs:
        split = next((kinds[part] for part in parts if part in kinds), "train")
        places.setdefault(split, []).append(np.arange(start, stop))
    places = places if len(places) > 1 else {"all": places.popitem()[1]}
    kept = {split: np.setdiff1d(np.concatenate(x), listing.beside) for split, x in places.items()}
    splits = {split: ListedExamples.of_inputs(listing.files[x]) for split, x in kept.items()}
    roles = {"split": NONE} if columns.is_unsplit else {}
    return Dataset(str(root), splits, (), layout="folders", columns=roles)
