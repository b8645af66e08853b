"""How a data set was understood: in a few lines for `train`, and in full for `inspect`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vit_jax.core.errors import a_few, printable
from vit_jax.core.log import log
from vit_jax.data.manifest import Divisible, Listed


@dataclasses.dataclass(frozen=True)
class Summary:
    """`columns` are by role, and `sizes` by split."""

    name: str
    layout: str
    columns: Mapping[str, str]
    classes: Sequence[str]
    sizes: Mapping[str, int]
    notes: Sequence[str] = ()

    def lines(self) -> Iterator[str]:
        roles = a_few((f"{role}: {name}" for role, name in self.columns.items()), 10)
        yield f"Data: {self.name}, read as {self.layout}" + (f" ({roles})." if roles else ".")
        if self.sizes:
            yield f"  Splits: {a_few((f'{name} {n:,}' for name, n in self.sizes.items()), 10)}."
        if self.classes:
            yield f"  {len(self.classes):,} classes: {a_few(self.classes, 10)}."
        yield from (f"  {note}" for note in self.notes)


class Sample(NamedTuple):
    """`picture` is a JPEG file's content."""

    split: str
    label: str
    text: str
    picture: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Inspection:
    """
    Attributes:
      splits: for each, what `describe` gives, and its `classes` with the count of each.
      unreadable: the error of each such file.
    """

    summary: Summary
    splits: Mapping[str, Mapping[str, Any]]
    unreadable: Sequence[str] = ()
    samples: Sequence[Sample] = ()

    def to_json(self) -> dict[str, Any]:
        about = self.summary
        return dict(
            dataset=about.name,
            layout=about.layout,
            columns=dict(about.columns),
            classes=list(about.classes),
            splits=self.splits,
            copies=sum((x["copies"] or 0) + (x["shared"] or 0) for x in self.splits.values()),
            unreadable=list(self.unreadable),
            notes=list(about.notes),
        )

    def lines(self) -> Iterator[str]:
        yield from map(printable, self.summary.lines())
        for name, split in self.splits.items():
            yield printable(f"{name}: {split_in_words(split)}")
            for label, count in split["classes"].items():
                yield f"  {count:>9,}  {printable(label)}"
        yield f"{len(self.unreadable):,} unreadable"
        yield from (f"  {printable(error)}" for error in self.unreadable)


def describe(examples: Divisible, train: Divisible | None) -> dict[str, Any]:
    """Its `count`, the `copies` within it, and how many are `shared` with another split `train`."""
    unseen = examples
    if train is not None and train is not examples:
        unseen = examples.apart_from(train, memory := train.remembered()).unseen(memory)
    copies = examples.manifest.copies if isinstance(examples, Listed) else None
    return dict(count=len(examples), copies=copies, shared=len(examples) - len(unseen), classes={})


def split_in_words(split: Mapping[str, Any]) -> str:
    parts = dict(count="examples", copies="copies of others", shared="also in train")
    return ", ".join(f"{split[key]:,} {words}" for key, words in parts.items() if split[key])


def log_run(summary: Summary, train: Divisible, scored: Divisible, eval_split: str) -> None:
    copies = train.manifest.copies if isinstance(train, Listed) else 0
    among = f" ({copies:,} of them copies of others)" if copies else ""
    use = f"Training on {len(train):,}{among}, and evaluating on {len(scored):,} of {eval_split!r}."
    log.info("\n".join([*summary.lines(), f"  {use}"]))
