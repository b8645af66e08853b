"""Finds the file that a table's cell means, which may lack its folder and its suffix."""

import functools
import os
import re
import unicodedata
from pathlib import Path

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data.media import Media
from vit_jax.data.names import mentions_masks, splits_among
from vit_jax.io import cloud
from vit_jax.io.table import Table
from vit_jax.io.text_files import read_text

_KINETICS_COLUMNS = ("youtube_id", "time_start", "time_end")


class Finder:
    """For the tables in the folder `root`."""

    def __init__(self, root: Path, media: Media) -> None:
        self._root, self._media = root, media

    def __call__(self, cell: str, table: Path, split: str | None = None) -> str | None:
        """Of several files that fit, it takes the one in a folder of `split`."""
        if len(fitting := self.fitting(cell, table, split)) > 1:
            raise UserError(
                f"{cell!r} in {table} could mean any of {a_few(fitting, 3)}. Give its whole path."
            )
        return fitting[0] if fitting else None

    def fitting(self, cell: str, table: Path, split: str | None = None) -> list[str]:
        path = cell.replace("\\", "/")  # Windows' separator.
        accented = [unicodedata.normalize(x, path) for x in ("NFC", "NFD")]  # macOS uses NFD.
        forms = dict.fromkeys([cell, path, *accented])
        for folder in (self._root, self._root / "images", self._root / table.stem) if cell else ():
            for form in forms:
                if self._is_file(found := str(folder / form)):
                    return [found]
        name = self._bare(path.rstrip("/").removeprefix("./"))
        named = self._by_ending.get(tuple(name.split("/")[-2:]), ())
        fitting = [each for each in named if f"/{self._bare(each)}".endswith(f"/{name}")]
        suffix = os.path.splitext(path)[1].lower()
        for prefers in (
            lambda x: self._media.owns(path) and x.lower().endswith(suffix),
            lambda x: not any(map(mentions_masks, self.folders_of(x))),
            lambda x: split in splits_among(self.folders_of(x)).values(),
        ):
            fitting = [*filter(prefers, fitting)] or fitting
        return fitting

    def folders_of(self, file: str) -> list[str]:
        return file.removeprefix(str(self._root)).split("/")[:-1]

    def _bare(self, path: str) -> str:
        bare = os.path.splitext(path)[0] if self._media.owns(path) else path
        return unicodedata.normalize("NFC", bare)

    def _is_file(self, path: str) -> bool:
        return path in self._in_bucket if cloud.is_remote(self._root) else os.path.isfile(path)

    @functools.cached_property
    def _in_bucket(self) -> set[str]:
        """One listing answers for all files, where each would take a request."""
        return {f"{self._root}/{name}" for name in cloud.files_below(self._root)}

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[str]]:
        """By the stem, and by that with its folder, since videos may name their frames alike."""
        found: dict[tuple[str, ...], list[str]] = {}
        for path in self._media.find(self._root):
            parts = tuple(self._bare(path).split("/"))
            for ending in {parts[-1:], parts[-2:]}:
                found.setdefault(ending, []).append(path)
        return found


def spaced_table(file: Path, media: Media) -> Table | None:
    """A list with no header whose every line is a path, a space and a class's number."""
    lines = [(n, x.strip()) for n, x in enumerate(read_text(file).splitlines(), 1) if x.strip()]
    rows = []
    for number, line in lines:
        path, _, label = line.rpartition(" ")
        path = path.rstrip(" ").strip('"')
        is_path = media.owns(path) or (media.frames and path and not {*",;\t"} & {*path})
        if not (is_path and re.fullmatch("[0-9]+", label)):
            return None
        rows.append((number, [path, label]))
    return Table.of(file, None, rows) if rows else None


def downloaded(table: Table, find: Finder) -> Table:
    """The rows of a Kinetics table whose clip is there, with its name in the place of the id."""
    columns = [table.names.index(name) for name in _KINETICS_COLUMNS if name in table.names]
    kept, missing = [], []
    for line, cells in table.rows:
        video, *times = (cells[column].strip() for column in columns)
        trimmed = "_".join([video, *(time.removesuffix(".0").zfill(6) for time in times)])
        if name := next((each for each in (trimmed, video) if find(each, table.file)), None):
            kept.append((line, [name if n == columns[0] else c for n, c in enumerate(cells)]))
        else:
            missing.append(trimmed)
    if not kept:
        raise UserError(
            f"None of the videos of {table.file} is below its folder: {a_few(missing, 3)}."
        )
    if missing:  # Every copy of Kinetics lacks those that have left YouTube.
        log.warning(
            f"{len(missing):,} of the {len(table.rows):,} videos of {table.file} are not below its "
            f"folder, and are left out: {a_few(missing, 3)}."
        )
    return Table(table.file, table.header, table.names, kept)
