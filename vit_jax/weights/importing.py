"""The last step of every reader of another library's files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.weights.rules import required
from vit_jax.weights.stored import CLASSIFIERS, HEAD, Arrays, Description, Segmenting, Stored


def imported(
    source: str,
    model: str,
    options: Mapping[str, Any],
    arrays: Arrays,
    preprocessing: Preprocessing,
    notes: Sequence[str],
    labels: tuple[str, ...] | None = None,
) -> Stored:
    description = Description(model, options, count_classes(arrays, source), labels, preprocessing)
    if "decoder" in options:
        segmenting = Segmenting(short_side=min(preprocessing.resolution), window="whole")
        description = dataclasses.replace(description, segmenting=segmenting)
    return Stored(source, description, arrays, tuple(notes))


def count_classes(arrays: Arrays, source: str) -> int:
    for kernel, rank in ((HEAD + "kernel", 2), (CLASSIFIERS + "/kernel", 4)):
        if kernel in arrays:
            return required(arrays, kernel, rank, source).shape[-1]
    return 0
