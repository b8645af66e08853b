"""`inspect` for labelled files: counts every class, and tries to read every file."""

import collections
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.machine import usable_cores
from vit_jax.data import summary
from vit_jax.data.dataset import NO_LABEL, Dataset, Examples
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.manifest import Listed
from vit_jax.data.summary import Inspection, Sample
from vit_jax.runtime import hosts
from vit_jax.tasks.common.pictures import SIDE, as_jpeg, picture_of
from vit_jax.tasks.common.resolving import sampled_range

_PREPARED_SAMPLE = 1000  # A prepared set may be too large to read.
_SAMPLES, _SAMPLED_CLASSES = 6, 100


def inspect(
    data: Dataset, input_format: InputFormat, draw_label: Callable[..., Any], side: int = SIDE
) -> Inspection:
    """`side` is that of the samples' pictures."""
    train = data.splits.get("train")
    if isinstance(input_format, Preprocessing):
        found = sampled_range(train or next(iter(data.splits.values())))
        input_format = dataclasses.replace(input_format, resolution=(SIDE,) * 2, value_range=found)
    splits, unreadable, samples = {}, list[str](), list[Sample]()
    for name, examples in data.splits.items():
        is_whole = isinstance(examples, Listed) or len(examples) <= _PREPARED_SAMPLE
        read = examples if is_whole else examples.sample(_PREPARED_SAMPLE)
        members = _read_all(read, input_format, unreadable, bool(data.classes))
        counts = {data.classes[x]: len(members[x]) for x in sorted(members) if data.classes}
        splits[name] = summary.describe(examples, train) | {"classes": counts if is_whole else {}}
        for label in sorted(members)[:_SAMPLED_CLASSES]:
            chosen = members[label][:: -(-len(members[label]) // _SAMPLES)]
            samples += [
                Sample(
                    name,
                    (data.classes or [""])[label],
                    *_shown(data, read[n], input_format, draw_label, side),
                )
                for n in chosen
            ]
    return Inspection(data.summary(), splits, unreadable, samples)


def _read_all(
    examples: Examples, input_format: InputFormat, errors: list[str], labelled: bool
) -> dict[int, list[int]]:
    """The places of each class's readable examples. It adds the others to `errors`."""

    def labels_of(index: int) -> Any:
        try:
            item, label = examples[index]
            input_format.view(item)
        except UserError as error:
            return error
        return np.setdiff1d(label, NO_LABEL).tolist() if labelled else [0]

    members: dict[int, list[int]] = collections.defaultdict(list)
    threads = ThreadPoolExecutor(usable_cores())
    try:
        results = threads.map(labels_of, range(len(examples)))
        for index, found in enumerate(hosts.progress(results, "Reading", len(examples))):
            errors += [str(found)] if isinstance(found, UserError) else []
            for label in () if isinstance(found, UserError) else found:
                members[label].append(index)
    finally:
        threads.shutdown(cancel_futures=True)
    return members


def _shown(
    data: Dataset, example: tuple[Any, Any], input_format: InputFormat, draw_label: Any, side: int
) -> tuple[str, bytes | None]:
    item, label = example
    name = item.removeprefix(f"{data.name}/") if isinstance(item, str) else ""
    has_caption = isinstance(label, list) and isinstance(label[0], str)
    name = f"{name}: {label[0]}" if has_caption else name
    picture = picture_of(item, input_format)
    return name, as_jpeg(picture and draw_label(picture, label, data), side)
