"""Finds the splits of a parallel corpus, as `SPLIT.LANG` files or tables, and reads them."""

import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seq2seq.data import pair_files
from seq2seq.data.languages import language_of
from seq2seq.data.pair_files import Found, Languages
from seq2seq.data.pairs import Pairs
from vit_jax.core.errors import UserError, a_few, unknown
from vit_jax.core.log import log
from vit_jax.data import cache
from vit_jax.data.columns import Columns
from vit_jax.data.media import unread_format
from vit_jax.data.names import split_name
from vit_jax.data.sources.places import locate
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.files import PathLike, files_in
from vit_jax.io.text_files import read_lines, suffix_of

_LAYOUTS = (
    "Parallel text is a folder of SPLIT.LANG or SPLIT.tsv files, a table, a TMX file, or tfds:NAME."
)
_TABLE = "table"
_ROW_SPLITS = ("train", "val", "test")
_TAG_LINE = re.compile(r"\s*</?[a-z]+\b.*>\s*")  # IWSLT's `<url>…</url>` and the like.


class TextFiles:
    """A single file is the split "train", unless a column of it tells each row's split.

    Attributes:
      layout, columns: how the training split is read.
    """

    def __init__(
        self, name: PathLike, source_lang: str, target_lang: str, columns: Columns | None = None
    ) -> None:
        self.path, self.languages = locate(name, _LAYOUTS), (source_lang, target_lang)
        self._given, self._files = columns or Columns(), _list_files(self.path, self.languages)
        self.splits = [
            split
            for split, files in self._files.items()
            if _TABLE in files or any(language.lower() in files for language in self.languages)
        ]
        if not self.splits:
            held = files_in(self.path) if self.path.is_dir() else [self.path]
            raise unread_format(self.path, map(suffix_of, held)) or UserError(
                f"{self.path} has no text in {source_lang!r} and {target_lang!r} (it holds: "
                f"{a_few(file.name for file in held) or 'nothing'}). {_LAYOUTS} source_lang and "
                "target_lang name the languages."
            )
        if len(self.splits) == 1 and not split_name(only := self.splits[0]) and "test" not in only:
            self._files["train"], self.splits = self._files[only], ["train"]
        self.layout, self.columns = "a file for each language", dict[str, str]()
        self._by_row: dict[str, Pairs] = {}
        if "train" in self.splits and len(used := self._used("train")) == 1:
            self.columns, self._by_row = self._load(used, "train")
            self.layout = "TMX" if suffix_of(used[0]) == ".tmx" else "table"
            if twice := [x for x in self._by_row if x != "train" and x in self.splits]:
                raise UserError(f"{used[0]} and another file both hold the split {twice[0]!r}.")
            self.splits = [*self._by_row, *(x for x in self.splits if x != "train")]
        elif "train" in self.splits:
            self._given.refuse_for(self.path)

    def read(self, split: str) -> Pairs:
        key = _split_of(split, self.languages) or split
        if key in self._by_row:
            return self._by_row[key]
        if key not in self._files or (key == "train" and self._by_row):
            raise unknown(f"split of {self.path}", split, [*self.splits, "holdout"])
        return self._load(self._used(key), key)[1].get(key) or Pairs([], [])

    def _used(self, split: str) -> list[Path]:
        files = self._files[split]
        missing = [language for language in self.languages if language.lower() not in files]
        if missing and _TABLE not in files:
            raise UserError(
                f"The split {split!r} of {self.path} has no file for the language {missing[0]!r}, "
                f"only {a_few(file.name for file in files.values())}. Check source_lang and "
                "target_lang."
            )
        return [files[_TABLE]] if missing else [files[each.lower()] for each in self.languages]

    def _load(self, used: list[Path], split: str) -> tuple[dict[str, str], dict[str, Pairs]]:
        """The columns, and the pairs by split."""
        columns = self._given
        if split != "train":
            usual = {**columns.usual, **self.columns}
            columns = dataclasses.replace(columns, given={"split": "none"}, usual=usual)

        def build() -> Iterator[cache.Columns]:
            if len(used) == 1:
                found = pair_files.read(used[0], self.languages, columns)
            else:
                found = _read_two(*used)
            yield from Pairs.pack(found.pairs.interleaved())
            yield {"columns": np.frombuffer(json.dumps(found.columns).encode(), np.uint8)}
            if found.splits:
                yield {"splits": np.array([*map(_ROW_SPLITS.index, found.splits)], np.uint8)}
            if found.pairs.groups is not None:
                yield {"groups": found.pairs.groups}

        key = ["parallel", cache.stamps(used), self.languages, dataclasses.asdict(columns)]
        stored = cache.cached(key, build)
        pairs, roles = Pairs.unpack(stored), json.loads(stored["columns"].tobytes())
        if roles.get("source", "").isdecimal():
            first = zip((pairs.sources[0], pairs.targets[0]), self.languages, strict=True)
            shown = " and ".join(f"{text[:40]!r} as {language}" for text, language in first)
            log.info(f"{used[0]} has no header that names the languages. Reading {shown}.")
        if (rows := stored.get("splits")) is None:
            return roles, {split: pairs}
        return roles, {_ROW_SPLITS[n]: pairs.take(rows == n) for n in np.unique(rows)}


def _list_files(path: Path, languages: Languages) -> dict[str, dict[str, Path]]:
    """By split, and then by language or `_TABLE`."""
    if not path.is_dir():
        return {} if unread_format(path, [suffix_of(path)]) else {"train": {_TABLE: path}}
    found: dict[str, dict[str, Path]] = {}
    for file in files_in(path):
        match = re.fullmatch(r"([^.~].*?)\.([\w-]+)", file.name.removesuffix(".gz"))
        if match and (split := _split_of(match[1], languages)):
            kind = match[2].lower()
            is_deck = kind == "txt" and language_of(match[1], languages) in languages  # Anki's.
            is_table = is_deck or f".{kind}" in (*SUFFIXES, ".tmx")
            first = found.setdefault(split, {}).setdefault(_TABLE if is_table else kind, file)
            if first.name != file.name.removesuffix(".gz") and first != file:
                raise UserError(f"{first} and {file} are the same split. Keep one.")
    return found


def _split_of(stem: str, languages: Languages) -> str | None:
    """ "train" for "train.de-en" and "train.tags.de-en", and None for another pair's files."""
    if match := re.fullmatch(r"(.+?)(?:\.tags)?\.([a-z]{2,3})-([a-z]{2,3})", stem):
        spoken = {language_of(match[2], languages), language_of(match[3], languages)}
        if None not in spoken:
            return (split_name(match[1]) or match[1]) if spoken == {*languages} else None
    return split_name(stem) or stem


def _read_two(source_file: Path, target_file: Path) -> Found:
    sources, targets = read_lines(source_file), read_lines(target_file)
    count = min(len(sources), len(targets))
    if any(line.strip() for line in sources[count:] + targets[count:]):
        raise UserError(
            f"{source_file} has {len(sources):,} lines, but {target_file} has {len(targets):,}. "
            "Line n of one must translate line n of the other."
        )
    if ".tags." not in source_file.name:
        return Found(Pairs(sources[:count], targets[:count]), {})
    kept = [n for n in range(count) if not _TAG_LINE.fullmatch(sources[n])]
    return Found(Pairs([sources[n] for n in kept], [targets[n] for n in kept]), {})
