"""Finds the splits of a parallel corpus, as `SPLIT.LANG` files or TSV, and reads them."""

import re
from collections.abc import Iterator
from pathlib import Path

from seq2seq.data.lines import read_lines, tab_rows, table_rows
from seq2seq.data.pairs import Pairs
from vit_jax.data import cache
from vit_jax.data.dataset import split_name
from vit_jax.data.delimited import MOST_TITLE_ROWS, Row
from vit_jax.errors import UserError, some, unknown
from vit_jax.files import PathLike, any_path, files_in, no_such_path
from vit_jax.log import log

_LAYOUTS = "Parallel text is a folder of SPLIT.LANG or SPLIT.tsv files, a TSV or CSV, or tfds:NAME."
_TABLE = "table"
_CODE = re.compile("[a-z]{2}([-_][a-z]{2,4})?")


class TextFiles:
    """A single TSV file is the split "train"."""

    def __init__(self, name: PathLike, source_lang: str, target_lang: str) -> None:
        self.path, self.languages = any_path(name), (source_lang, target_lang)
        if not self.path.exists():
            raise no_such_path("data set", self.path, _LAYOUTS)
        self._files = _list_files(self.path)
        self.splits = [
            split
            for split, files in self._files.items()
            if _TABLE in files or any(language.lower() in files for language in self.languages)
        ]
        if not self.splits:
            found = some(file.name for files in self._files.values() for file in files.values())
            raise UserError(
                f"{self.path} has no text in {source_lang!r} and {target_lang!r} (it holds: "
                f"{found or 'nothing'}). {_LAYOUTS} source_lang and target_lang name the languages."
            )

    def read(self, split: str) -> Pairs:
        key = split_name(split) or split
        if key not in self.splits:
            raise unknown(f"split of {self.path}", split, [*self.splits, "holdout"])
        files = self._files[key]
        missing = [language for language in self.languages if language.lower() not in files]
        if missing and _TABLE not in files:
            raise UserError(
                f"The split {split!r} of {self.path} has no file for the language {missing[0]!r}, "
                f"only {some(file.name for file in files.values())}. Check source_lang and "
                "target_lang."
            )
        used = [files[_TABLE]] if missing else [files[each.lower()] for each in self.languages]

        def lines() -> Iterator[str]:
            pairs = _read_table(used[0], *self.languages) if missing else _read_pair(*used)
            return pairs.interleaved()

        return Pairs.cached([cache.stamps(used), self.languages], lines)


def _list_files(path: Path) -> dict[str, dict[str, Path]]:
    """By split, and then by language or `_TABLE`."""
    if not path.is_dir():
        return {"train": {_TABLE: path}}
    found: dict[str, dict[str, Path]] = {}
    for file in files_in(path):
        match = re.fullmatch(r"([^.].*?)\.([\w-]+)", file.name.removesuffix(".gz"))
        if match:
            files = found.setdefault(split_name(match[1]) or match[1], {})
            first = files.setdefault(
                _TABLE if match[2].lower() in ("csv", "tsv") else match[2].lower(), file
            )
            if first.name != file.name.removesuffix(".gz") and first != file:
                raise UserError(f"{first} and {file} are the same split. Keep one.")
    return found


def _read_pair(source_file: Path, target_file: Path) -> Pairs:
    sources, targets = read_lines(source_file), read_lines(target_file)
    count = min(len(sources), len(targets))
    if any(line.strip() for line in sources[count:] + targets[count:]):
        raise UserError(
            f"{source_file} has {len(sources):,} lines, but {target_file} has {len(targets):,}. "
            "Line n of one must translate line n of the other."
        )
    return Pairs(sources[:count], targets[:count])


def _read_table(file: Path, source_lang: str, target_lang: str) -> Pairs:
    rows = table_rows(file)
    if not (header := _find_header(file, rows, source_lang, target_lang)):
        rows = tab_rows(file)  # Without a header, any text with commas would pass for a CSV.
        columns = zip((source_lang, target_lang), rows[0][1] if rows else (), strict=False)
        shown = " and ".join(f"{cell[:40]!r} as {language}" for language, cell in columns)
        log.info(f"{file} has no header that names the languages. Reading {shown}.")
    first, width, source, target = header or (0, 2, 0, 1)
    for line, cells in rows[first:]:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{file}, line {line} has {len(cells)} cell(s) where {width} are expected. A TSV's "
                "sentence cannot hold a tab. A CSV, or more than two columns, need a header that "
                f"names {source_lang} and {target_lang}."
            )
    return Pairs(*([cells[column] for _, cells in rows[first:]] for column in (source, target)))


def _find_header(
    file: Path, rows: list[Row], source_lang: str, target_lang: str
) -> tuple[int, int, int, int] | None:
    """The first row of text, the number of columns, and those of the source and the target."""
    languages = (source_lang.lower(), target_lang.lower())
    headers = [[cell.strip(' "').lower() for cell in row] for _, row in rows[:MOST_TITLE_ROWS]]
    for number, header in enumerate(headers):
        for source, target in (languages, ("source", "target")):
            if source in header and target in header:
                return number + 1, len(header), header.index(source), header.index(target)
    if headers and len(headers[0]) > 1 and all(_CODE.fullmatch(c) for c in headers[0]):
        missing = next(language for language in languages if language not in headers[0])
        raise UserError(
            f"{file} has no column for the language {missing!r}, only {some(headers[0])}. Check "
            "source_lang and target_lang."
        )
    return None
