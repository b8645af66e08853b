"""The last step of every reader of another library's files."""

from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.weights.rules import required
from vit_jax.weights.stored import HEAD, Arrays, Description, Stored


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
    return Stored(source, description, arrays, tuple(notes))


def count_classes(arrays: Arrays, source: str) -> int:
    kernel = HEAD + "kernel"
    return required(arrays, kernel, 2, source).shape[1] if kernel in arrays else 0
