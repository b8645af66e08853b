"""Opens a data set of texts with labels: tables, or TFDS. It finds the splits and the columns."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from seq2seq.data.pairs import Pairs, held_out
from vit_jax.core.errors import UserError, a_few, unknown
from vit_jax.data import identities
from vit_jax.data.columns import NONE, Columns
from vit_jax.data.dataset import NO_MEMORY
from vit_jax.data.manifest import Listed, Manifest
from vit_jax.data.media import is_hidden, unread_format
from vit_jax.data.memory import Memory
from vit_jax.data.names import class_name, split_name
from vit_jax.data.sources import tfds
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tables import roles
from vit_jax.data.summary import Summary
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.files import PathLike, files_in
from vit_jax.io.table import NoColumn, Table, column_name
from vit_jax.io.text_files import suffix_of

ROLES = ("label", "split", "group")

_LAYOUTS = "Labelled text is a table or a .jsonl file, a folder of SPLIT.tsv, or tfds:NAME."
# In order of preference. They cover GLUE, as TFDS and as its own files have it.
_TEXTS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("question", "sentence")),
    *(("premise", "hypothesis"), ("#1_string", "#2_string"), ("text1", "text2")),
    *(("text_a", "text_b"), ("sentence",), ("text",)),
)
_LABELS = ("gold_label", "label", "is_duplicate", "quality", "score", "class", "target")
_OF_PAIRS = ("is_duplicate", "quality", "score")  # Sure to be labels only for text pairs.
_COUNTERS = ("", "id", "idx", "index")
_HOLDOUT_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Labelled(Listed):
    """
    Attributes:
      texts: the targets are empty if each example is a single text.
      labels: as the data spells them.
    """

    name: str
    texts: Pairs
    labels: Sequence[str]
    is_paired: bool

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def fingerprint(self) -> str:
        return self.texts.fingerprint

    @functools.cached_property
    def manifest(self) -> Manifest:
        """An example's identity is the hash of its texts, without its label."""
        if not self.is_paired:
            return self.texts.manifest
        both = map(" \0 ".join, zip(self.texts.sources, self.texts.targets, strict=True))
        return Manifest(identities.of_texts(both), self.texts.groups)

    def hold_out(self, memory: Memory | None = NO_MEMORY) -> tuple[Self, Self]:
        held = held_out(self.texts.sources, self.manifest, _HOLDOUT_SHARE, memory)
        return self.take(~held), self.take(held)

    def take(self, which: np.ndarray) -> Self:
        labels = list(itertools.compress(self.labels, which))
        return dataclasses.replace(self, texts=self.texts.take(which), labels=labels)


class LabelledSet:
    """A single file is the split "train", unless a column of it tells each row's split.

    Attributes:
      classes: in the order that TFDS gives them; empty for a table.
      columns: the name of the column in each role, as far as the data has been read.
    """

    NAMES = frozenset({*itertools.chain(*_TEXTS), *_LABELS} - {"target"})

    def __init__(
        self,
        name: PathLike,
        text_columns: Sequence[object] = (),
        columns: Columns | None = None,
        tfds_data_dir: PathLike | None = None,
    ) -> None:
        self.name, self.classes, self.columns = os.fspath(name), tuple[str, ...](), dict[str, str]()
        self._texts, self._given = tuple(map(column_name, text_columns)), columns or Columns()
        if len(self._texts) > 2:
            raise UserError(f"text_columns names one column or two, not {a_few(text_columns)}.")
        self._prepared = tfds.Prepared.open(name, tfds_data_dir) if tfds.is_tfds(name) else None
        self.layout, self._read = "TFDS" if self._prepared else "table", dict[str, Labelled]()
        self._files = {} if self._prepared else _list_files(locate(name, _LAYOUTS))
        self._by_row = self._from_file("train") if "train" in self._files else {}
        if twice := [x for x in self._by_row if x != "train" and x in self._files]:
            first, second = self._files["train"], self._files[twice[0]]
            raise UserError(f"{first} and {second} both hold {twice[0]!r}.")
        others = (split for split in self._files if split != "train")
        self.splits = list(self._prepared.splits) if self._prepared else [*self._by_row, *others]

    def validation_split(self) -> str | None:
        """MNLI's are called `validation_matched` and so on."""
        named = (each for each in sorted(self.splits) if split_name(each.split("_")[0]) == "val")
        return next(named, None)

    def is_slice_of_train(self, split: str) -> bool:
        return split == "holdout" and split not in self.splits

    def read(self, split: str) -> Labelled:
        if split not in self._read:
            self._read[split] = self._read_anew(split)
        return self._read[split]

    def _read_anew(self, split: str) -> Labelled:
        if self._prepared:
            return self._as_labelled(split, list(self._from_tfds(split)))
        if (key := split_name(split) or split) not in self.splits:
            raise unknown(f"split of {self.name}", split, [*self.splits, "holdout"])
        data = self._by_row[key] if key in self._by_row else self._from_file(key)[key]
        if not any(data.labels):
            raise NoColumn(f"The labels of {data.name} are withheld.")
        return data

    def summary(self, sizes: Mapping[str, int]) -> Summary:
        return Summary(self.name, self.layout, self.columns, (), sizes)

    def _as_labelled(
        self, split: str, rows: Sequence[Sequence[str]], groups: list[str] | None = None
    ) -> Labelled:
        name = f"the split {split!r} of {self.name}"
        if not rows:
            raise UserError(f"There is no example in {name}.")
        *texts, labels = zip(*rows, strict=True)
        seconds = texts[1] if len(texts) > 1 else [""] * len(rows)
        pairs = Pairs(texts[0], seconds, identities.of_groups(groups))
        return Labelled(name, pairs, labels, len(texts) > 1)

    def _from_file(self, own: str) -> dict[str, Labelled]:
        columns = dataclasses.replace(self._given, usual={**self._given.usual, **self.columns})
        named = (*self._texts, columns.given.get("label") or columns.usual.get("label", "\0"))
        is_numbered = all(str(name).isdecimal() for name in named) and bool(self._texts)
        table = Table.read(self._files[own], {*self.NAMES, *named}, lambda _: is_numbered)
        label = roles.named(table, columns, "label")
        if own == "train":
            group = roles.named(table, columns, "group")
        else:
            group = table.find(self.columns.get("group", "\0"))
        has_own = own == "train" and not columns.as_released
        split = roles.split_column(table, columns, [label, group]) if has_own else None
        texts = self._text_columns(table, [label, group, split])
        if label is None and own != "train" and self.columns and not {*table.names} & {*_LABELS}:
            raise table.lacks(f"column {self.columns['label']!r}", "columns.label")
        if label is None:
            label = _label_column(table, [*texts, group, split], columns, is_paired=len(texts) > 1)
        used = zip(ROLES, (label, split, group), strict=True)
        chosen = {role: table.header[column] for role, column in used if column is not None}
        chosen |= {"text": ",".join(table.header[x] for x in texts)}
        self.columns = chosen | ({"split": NONE} if columns.is_unsplit else {}) | self.columns

        labels = [*map(class_name, table.values(label))]
        splits = [own] * len(labels) if split is None else roles.splits_in(table, split)
        is_withheld = len({*splits}) > 1 or own != "train"
        is_withheld &= not any(x for x, kind in zip(labels, splits, strict=True) if kind == "test")
        for (line, _), name, kind in zip(table.rows, labels, splits, strict=True):
            if not (name or (is_withheld and kind == "test")):
                raise UserError(f"{table.file}, line {line} has no label.")
        rows = list(zip(*map(table.values, texts), labels, strict=True))
        groups = roles.groups_in(table, group)
        if len(kinds := dict.fromkeys(splits)) == 1:
            return {splits[0]: self._as_labelled(splits[0], rows, groups)}
        return {x: self._as_labelled(x, rows, groups).take(np.array(splits) == x) for x in kinds}

    def _text_columns(self, table: Table, taken: list[int | None]) -> list[int]:
        if self._texts:
            return [table.require(name, "text_columns") for name in self._texts]
        free = [name for column, name in enumerate(table.names) if column not in taken]
        others = [name for name in free if name not in (*_LABELS, *roles.LABELS, *_COUNTERS)]
        names = next((x for x in _TEXTS if set(x) <= set(free)), others if len(others) == 1 else ())
        if not names:
            raise table.lacks("column for the text", "text_columns")
        return [table.require(name, "text_columns") for name in names]

    def _from_tfds(self, split: str) -> Iterator[list[str]]:
        assert self._prepared
        given = dict(self._given.given)
        label = given.pop("label", None)
        Columns(given).refuse_for(self.name)
        features = {column_name(name): name for name in self._prepared.info.features}
        table = Table(Path(self.name), list(features.values()), list(features), [])
        wanted = label or next((x for x in _LABELS if x in features), "label")
        column = table.require(wanted, "columns.label")
        label = table.header[column]
        texts = [table.header[x] for x in self._text_columns(table, [column])]
        self.columns = dict(label=label, text=",".join(texts))
        self.classes = tuple(getattr(self._prepared.info.features[label], "names", None) or ())
        is_number = not hasattr(self._prepared.info.features[label], "names")
        for record in self._prepared.records(split):
            (value,) = getattr(record[label], record[label].WhichOneof("kind")).value
            if value == -1 and (not is_number or split.startswith("test")):
                raise NoColumn(f"The labels of the split {split!r} of {self.name} are withheld.")
            name = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            cells = (record[each].bytes_list.value[0].decode(errors="replace") for each in texts)
            yield [*cells, self.classes[value] if self.classes else name]


def _label_column(
    table: Table, taken: list[int | None], columns: Columns, *, is_paired: bool
) -> int:
    if columns.as_released and (name := next((x for x in _LABELS if x in table.names), None)):
        return table.require(name, "columns.label")
    has_plain = bool({*roles.LABELS} & {*table.names})
    sure = _OF_PAIRS if is_paired and not has_plain else ()
    return roles.only_label(table, roles.label_candidates(table, taken, sure, values=True), columns)


def _list_files(path: Path) -> dict[str, Path]:
    files = files_in(path) if path.is_dir() else [path]
    found: dict[str, Path] = {}
    for file in files:
        if suffix_of(file) in SUFFIXES and not is_hidden(file.name):
            stem = Path(file.name.removesuffix(".gz")).stem
            if (first := found.setdefault(split_name(stem) or stem, file)) != file:
                raise UserError(f"{first} and {file} are the same split. Keep one.")
    if not found and (error := unread_format(path, map(suffix_of, files))):
        raise error
    if not path.is_dir():
        return {"train": path}
    if not found:
        raise UserError(f"{path} holds no table. {_LAYOUTS}")
    return found
