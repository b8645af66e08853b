"""What lists of videos do differently from other tables: they name a video by its id."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from vit_jax.data.delimited import Row
from vit_jax.data.media import Media
from vit_jax.errors import UserError, some
from vit_jax.log import log

_KINETICS_COLUMNS = ("youtube_id", "time_start", "time_end")

Finder = Callable[[str], str | None]


def spaced_rows(text: str, media: Media) -> list[Row] | None:
    """Of a list with no header whose every line is a path, a space and a class's number."""
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    matches = [(n, re.fullmatch(r'"?([^\t]*?[^\s,;"])"? +([0-9]+)', line)) for n, line in lines]
    rows = [(number, list(match.groups())) for number, match in matches if match]
    are_paths = (media.owns(x) or (media.frames and not {*",;"} & {*x}) for _, (x, _) in rows)
    return rows if len(rows) == len(lines) and all(are_paths) else None


def finder(root: Path, media: Media) -> Finder:
    """A name, with or without folders and suffix -> the example below `root` that ends so."""

    @functools.cache
    def by_stem() -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in media.find(root):
            found.setdefault(os.path.basename(bare(path)), []).append(path)
        return found

    def bare(path: str) -> str:
        return os.path.splitext(path)[0] if media.owns(path) else path

    def find(name: str) -> str | None:
        name = bare(name.replace("\\", "/").rstrip("/").removeprefix("./"))
        named = by_stem().get(os.path.basename(name), ())
        fitting = [path for path in named if f"/{bare(path)}".endswith(f"/{name}")]
        if len(fitting) > 1:
            raise UserError(f"{name!r} could mean any of {some(fitting, 3)}. Give its whole path.")
        return fitting[0] if fitting else None

    return find


def downloaded(table: Path, header: list[str], rows: list[Row], find: Finder) -> list[Row]:
    """The rows of a Kinetics table whose clip is there, with its name in the place of the id."""
    columns = [header.index(name) for name in _KINETICS_COLUMNS if name in header]
    kept, missing = [], []
    for line, cells in rows:
        video, *times = (cells[column] if column < len(cells) else "" for column in columns)
        trimmed = "_".join([video, *(time.removesuffix(".0").zfill(6) for time in times)])
        if name := next((each for each in (trimmed, video) if find(each)), None):
            kept.append((line, [name if n == columns[0] else c for n, c in enumerate(cells)]))
        else:
            missing.append(trimmed)
    if missing and not kept:
        raise UserError(f"None of the videos of {table} is below its folder: {some(missing, 3)}.")
    if missing:  # Every copy of Kinetics lacks those that have left YouTube.
        log.warning(
            f"{len(missing):,} of the {len(rows):,} videos of {table} are not below its folder, "
            f"and are left out: {some(missing, 3)}."
        )
    return kept
