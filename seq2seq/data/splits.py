"""From a reader of text to the examples of a run, of an evaluation, or of `inspect`."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data import leaks, summary
from vit_jax.data.columns import Columns
from vit_jax.data.memory import Memory
from vit_jax.data.summary import Inspection, Sample, Summary
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.table import NoColumn

_SAMPLES = 6


class Reader(Protocol):
    """What it reads is `Divisible`, and has a `fingerprint`."""

    name: str
    splits: list[str]

    def read(self, split: str) -> Any: ...

    def is_slice_of_train(self, split: str) -> bool: ...

    def summary(self, sizes: dict[str, int]) -> Summary: ...


R = TypeVar("R", bound=Reader)


def for_run(data: Reader, config: ConfigDict, past: leaks.Past) -> tuple[Any, leaks.Checked[Any]]:
    """The examples to train on, and those to evaluate on."""
    name, is_holdout = config.train_split or "train", data.is_slice_of_train(config.eval_split)
    train = whole = data.read(name)
    if is_holdout:
        train, held_out = whole.hold_out(past.memory_for(whole.fingerprint))
    else:
        held_out = data.read(config.eval_split)
    # A run of 0.1.0 has the fingerprint of what it trains on.
    fingerprint = (whole if past.memory else train).fingerprint
    checked = leaks.check_run(train, held_out, past, fingerprint, config, is_holdout=is_holdout)
    sizes = {name: len(whole)} | ({} if is_holdout else {config.eval_split: len(held_out)})
    summary.log_run(data.summary(sizes), train, checked.scored, config.eval_split)
    return train, checked


def open_for(
    known: Any, dataset: PathLike, columns: Columns, read: Callable[[Columns], R]
) -> tuple[R, Memory | None]:
    """Opens the data for the model that `known` describes. Also gives what it was trained on."""
    memory = known.memory
    if known.data_fingerprint and not memory and any_path(dataset).is_file():
        with contextlib.suppress(UserError):  # The fingerprint fits only 0.1.0's reading.
            former = read(dataclasses.replace(columns, as_released=True))
            columns = dataclasses.replace(columns, usual=former.summary({}).columns)
            memory = _recalled(former.read("train"), known.data_fingerprint)
    return read(columns), memory


def for_evaluation(
    data: Reader, split: str, known: Any, memory: Memory | None, *, include_seen: bool
) -> tuple[Any, dict[str, Any]]:
    """The examples to score the model that `known` describes on, and its `split` and `seen`."""
    is_holdout = data.is_slice_of_train(split)
    examples = data.read("train" if is_holdout else split)
    memory = memory or _recalled(examples, known.data_fingerprint)
    examples = leaks.holdout_of(examples, memory) if is_holdout else examples
    where = f"the split {split!r} of {data.name}"
    has_groups = "group" in data.summary({}).columns and "train" in data.splits
    train = data.read("train") if has_groups else None
    scored, seen = leaks.check_evaluation(
        examples, memory, where, include_seen=include_seen, train=train
    )
    if split == "train" and known.data_fingerprint and seen is None:
        log.warning(
            f"This model does not record what it was trained on. If that is in {data.name}, the "
            "score is too high."
        )
    is_rest = split == "train" and len(scored) < len(examples)
    return scored, dict(split=leaks.HOLDOUT if is_rest else split, seen=seen)


def _recalled(examples: Any, fingerprint: str | None) -> Memory:
    """Infers from its fingerprint what a model without a `Memory` was trained on."""
    if fingerprint and fingerprint == examples.fingerprint:
        return leaks.recovered(examples, was_held_out=False)
    if fingerprint and fingerprint == examples.hold_out(None)[0].fingerprint:
        return leaks.recovered(examples, was_held_out=True)
    return Memory(is_partial=True)


def inspect(
    data: Reader, text_of: Callable[[Any, int], str], labels_of: Callable[[Any], Sequence[str]]
) -> Inspection:
    """`labels_of` gives the class of each example, or none at all."""
    read, splits, samples = {}, {}, list[Sample]()
    for name in data.splits:
        try:
            read[name] = data.read(name)
        except NoColumn as error:
            log.info(f"The split {name!r} is left out. {error}")
    for name, examples in read.items():
        members = collections.defaultdict(list)
        for index, label in enumerate(labels := labels_of(examples)):
            members[label].append(index)
        counts = {label: len(members[label]) for label in sorted(members)}
        splits[name] = summary.describe(examples, read.get("train")) | {"classes": counts}
        for label, places in sorted(members.items()) if labels else [("", range(len(examples)))]:
            samples += [Sample(name, label, text_of(examples, n)[:500]) for n in places[:_SAMPLES]]
    about = data.summary({name: len(examples) for name, examples in read.items()})
    classes = sorted({label for split in splits.values() for label in split["classes"]})
    return Inspection(dataclasses.replace(about, classes=classes), splits, (), samples)
