"""Rounds a trained model's weights to 8 bits, and finds those that can be stored so."""

import functools
from typing import Any

import jax
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.layers import int8
from vit_jax.models.common.registry import find_model
from vit_jax.tasks.common.predictor import Predictor
from vit_jax.training.optim.optimizers import input_axes
from vit_jax.weights.description import Arrays, Description, Stored
from vit_jax.weights.scaled import SCALES, multiplied

OPTION = "int8"


def check_model(description: Description) -> None:
    if OPTION not in find_model(description.model).defaults:
        raise UserError(
            f"A ViT, a BERT or a Transformer can compute in 8 bits, but not this "
            f"{description.model}."
        )


def rounded(net: Predictor) -> Predictor:
    """Its kernels and embeddings have 8 bits, and its blocks multiply integers."""
    arrays = net.arrays()
    for name in filter(_is_matrix, arrays):
        arrays |= multiplied(_as_integers(name, arrays[name]))
    description = net.description.replace(options={**net.description.options, OPTION: True})
    return net.from_stored(Stored("its rounded weights", description, arrays), net.model.dtype)


def for_storage(description: Description, arrays: Arrays) -> Arrays:
    """Each array of an 8-bit model becomes integers and their scales, if that loses nothing."""
    stored = dict(arrays)
    for name in filter(_is_matrix, arrays if description.options.get(OPTION) else ()):
        integers = _as_integers(name, arrays[name])
        if np.array_equal(multiplied(integers)[name], arrays[name]):
            stored |= integers
    return stored


def _is_matrix(name: str) -> bool:
    return name.startswith("params/") and name.endswith(("/kernel", "/embedding"))


def _as_integers(name: str, array: np.ndarray) -> Arrays:
    """With a scale for each output channel, or for each row of a table."""
    shared = input_axes(name, array.ndim) if name.endswith("/kernel") else (array.ndim - 1,)
    found = _quantised(array, shared)
    return {name: np.asarray(found.qvalue), SCALES + name: np.asarray(found.scale)}


@functools.partial(jax.jit, static_argnums=1)
def _quantised(array: Any, shared: tuple[int, ...]) -> Any:
    return int8.quantised(array, shared)
