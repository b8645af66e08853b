"""What labels mean: classes, or numbers to regress on."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from seq2seq.data.labelled import Labelled
from vit_jax.core.errors import UserError, a_few
from vit_jax.data.classes import MISSING, match_indices, match_names
from vit_jax.data.names import check_classes, is_numeral, sort_classes
from vit_jax.io.table import as_number

_MOST_WHOLE_NUMBERS = 100  # Beyond so many, whole numbers may as well be quantities.


@dataclasses.dataclass(frozen=True)
class Targets:
    """With no `classes`, the model's one output is a label less `mean`, over `deviation`."""

    classes: Sequence[str] = ()
    mean: float = 0.0
    deviation: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))  # JSON gives a list.

    @classmethod
    def of(cls, data: Labelled, known: Sequence[str], regression: bool | None) -> "Targets":
        """`known` are the classes, if the data lists them. Fractions call for regression."""
        spelled = set(data.labels)
        numbers = [as_number(label) for label in spelled]
        if regression is None and not known:
            regression = any(each and each % 1 for each in numbers)
            are_many = len(numbers) > max(_MOST_WHOLE_NUMBERS, len(data) / 10)
            if are_many and not regression and None not in numbers:
                raise UserError(
                    f"The labels of {data.name} are {len(numbers):,} whole numbers. Set "
                    "--config.regression=true if they are quantities, and false if classes."
                )
        if regression:
            values = _values(data)
            return cls((), float(values.mean()), float(values.std()) or 1.0)
        names = sort_classes(map(_plain, spelled))
        if len(names) < 2:
            raise UserError(f"There is only the label {names[0]!r} in {data.name}; two are needed.")
        words = [name for name in names if as_number(name) is None]
        if len(words) == 1 and len(names) > 2 and data.labels.count(words[0]) == 1:
            raise UserError(
                f"All labels in {data.name} are numbers but one: {words[0]!r}. Mend it."
            )
        check_classes(names, data.name)
        # Of two classes the second is the positive one, for F1.
        return cls(tuple(known or sorted(names, key=lambda x: not re.match("not[ _-]", x, re.I))))

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def encode(self, data: Labelled) -> np.ndarray:
        """An index or a scaled number for each example. A class is found by name, or by index."""
        if not self.classes:
            return ((_values(data) - self.mean) / self.deviation).astype(np.float32)
        spelled = sorted(set(data.labels))
        names = [label if label in self.classes else _plain(label) for label in spelled]
        index = match_names(names, self.classes)
        if (index == MISSING).all() and not any(map(is_numeral, self.classes)):
            index = match_indices(names, len(self.classes))
        if MISSING in index:
            strange = (name for name, each in zip(names, index, strict=True) if each == MISSING)
            raise UserError(
                f"These labels in {data.name} are not among the model's: {a_few(strange)}. It has: "
                f"{a_few(self.classes, 10)}."
            )
        by_label = dict(zip(spelled, index.tolist(), strict=True))
        return np.array([by_label[label] for label in data.labels], np.int32)


def _values(data: Labelled) -> np.ndarray:
    numbers = [as_number(label) for label in data.labels]
    if None in numbers:
        label = data.labels[numbers.index(None)]
        raise UserError(
            f"The label {label!r} in {data.name} is not a number to regress on. If the labels are "
            "classes, train with --config.regression=false."
        )
    return np.array(numbers)


def _plain(label: str) -> str:
    """Spreadsheets and pandas write 1 as "1.0"."""
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", label)
