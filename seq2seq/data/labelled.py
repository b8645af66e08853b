"""Opens a data set of texts with labels: tables, or TFDS. It finds the splits and the columns."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seq2seq.data import records
from seq2seq.data.lines import suffix_of
from seq2seq.data.pairs import Pairs
from seq2seq.data.records import NoColumn
from vit_jax.data import tfds
from vit_jax.data.dataset import class_name, split_name
from vit_jax.data.delimited import column_name
from vit_jax.data.media import is_hidden
from vit_jax.errors import UserError, some, unknown
from vit_jax.files import PathLike, any_path, files_in, no_such_path

_LAYOUTS = "Labelled text is a .tsv, .csv or .jsonl file, a folder of SPLIT.tsv, or tfds:NAME."
# In order of preference. They cover GLUE, as TFDS and as its own files have it.
_TEXTS = (
    *(("sentence1", "sentence2"), ("question1", "question2"), ("question", "sentence")),
    *(("premise", "hypothesis"), ("#1_string", "#2_string"), ("text1", "text2")),
    *(("text_a", "text_b"), ("sentence",), ("text",)),
)
_LABELS = ("gold_label", "label", "is_duplicate", "quality", "score", "class", "target")
_COUNTERS = ("", "id", "idx", "index")


@dataclasses.dataclass(frozen=True)
class Labelled:
    """
    Attributes:
      texts: where examples are no pairs, each target is empty.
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

    def hold_out(self) -> tuple["Labelled", "Labelled"]:
        """(the rest, a slice)."""
        held = self.texts.held_out(0.1)
        return self._take(~held), self._take(held)

    def _take(self, which: np.ndarray) -> "Labelled":
        labels = list(itertools.compress(self.labels, which))
        return Labelled(self.name, self.texts.take(which), labels, self.is_paired)


class LabelledSet:
    """A single file is the split "train". Columns that are not named are found.

    Attributes:
      classes: in the order that TFDS gives them; empty for a table.
    """

    def __init__(
        self,
        name: PathLike,
        text_columns: Sequence[object] = (),
        label_column: object = None,
        tfds_data_dir: PathLike | None = None,
    ) -> None:
        self.name, self.classes = os.fspath(name), tuple[str, ...]()
        self._texts = tuple(map(column_name, text_columns))
        self._label = None if label_column is None else column_name(label_column)
        if len(self._texts) > 2:
            raise UserError(f"text_columns names one column or two, not {some(text_columns)}.")
        self._prepared = tfds.Prepared.open(name, tfds_data_dir) if tfds.is_tfds(name) else None
        self._files = {} if self._prepared else _list_files(any_path(name))
        self.splits = list(self._prepared.splits if self._prepared else self._files)

    def validation_split(self) -> str | None:
        """MNLI's are called `validation_matched` and so on."""
        named = (each for each in sorted(self.splits) if split_name(each.split("_")[0]) == "val")
        return next(named, None)

    def is_slice_of_train(self, split: str) -> bool:
        return split == "holdout" and split not in self.splits

    def read(self, split: str) -> Labelled:
        if self.is_slice_of_train(split):
            return self.read("train").hold_out()[1]
        name = f"the split {split!r} of {self.name}"
        rows = list(self._from_tfds(split) if self._prepared else self._from_file(split))
        if not rows:
            raise UserError(f"There is no example in {name}.")
        *texts, labels = zip(*rows, strict=True)
        pairs = Pairs(texts[0], texts[1] if len(texts) > 1 else [""] * len(rows))
        return Labelled(name, pairs, labels, len(texts) > 1)

    def _choose(self, found: list[str], where: object) -> list[str]:
        label = self._label or next((name for name in _LABELS if name in found), None)
        others = [name for name in found if name not in (label, *_COUNTERS)]
        known = (names for names in _TEXTS if set(names) <= set(others))
        texts = self._texts or next(known, tuple(others) if len(others) == 1 else ())
        for field, names in (("label_column", [label] if label else []), ("text_columns", texts)):
            if not names or not set(names) <= set(found):
                absent = next((repr(name) for name in names if name not in found), None)
                raise NoColumn(
                    f"{where} has no column {absent or 'for the ' + field.partition('_')[0]}. Its "
                    f"columns are: {some((name[:40] for name in found), 20)}. Choose with "
                    f"{field}; without a header, give numbers from 1."
                )
        return [*texts, str(label)]

    def _from_file(self, split: str) -> Iterator[list[str]]:
        if not (file := self._files.get(split_name(split) or split)):
            raise unknown(f"split of {self.name}", split, [*self.splits, "holdout"])
        has_header = not all(str(name).isdecimal() for name in (*self._texts, self._label))
        rows = records.read_records(file, lambda x: self._choose(x, file), has_header=has_header)
        for line, (*texts, label) in rows:
            if not class_name(label):
                raise UserError(f"{file}, line {line} has no label.")
            yield [*texts, class_name(label)]

    def _from_tfds(self, split: str) -> Iterator[list[str]]:
        assert self._prepared
        features = {column_name(name): name for name in self._prepared.info.features}
        *texts, label = (features[name] for name in self._choose(list(features), self.name))
        self.classes = tuple(getattr(self._prepared.info.features[label], "names", None) or ())
        is_number = not hasattr(self._prepared.info.features[label], "names")
        for record in self._prepared.records(split):
            (value,) = getattr(record[label], record[label].WhichOneof("kind")).value
            if value == -1 and (not is_number or split.startswith("test")):
                raise NoColumn(f"The labels of the split {split!r} of {self.name} are withheld.")
            name = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            cells = (record[each].bytes_list.value[0].decode(errors="replace") for each in texts)
            yield [*cells, self.classes[value] if self.classes else name]


def _list_files(path: Path) -> dict[str, Path]:
    if not path.exists():
        raise no_such_path("data set", path, _LAYOUTS)
    if not path.is_dir():
        return {"train": path}
    found: dict[str, Path] = {}
    for file in files_in(path):
        if suffix_of(file) in records.SUFFIXES and not is_hidden(file.name):
            stem = re.sub(r"\.\w+(\.gz)?$", "", file.name, flags=re.I)
            if (first := found.setdefault(split_name(stem) or stem, file)) != file:
                raise UserError(f"{first} and {file} are the same split. Keep one.")
    if not found:
        raise UserError(f"{path} holds no table. {_LAYOUTS}")
    return found
