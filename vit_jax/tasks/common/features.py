"""What a model knows of an input before it classifies, and how alike two inputs are by that."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables

_TEMPERATURE = 0.07  # Of the neighbours' votes, as in DINO (Caron et al., 2021).
_QUERIES_AT_ONCE = 256


def features(model: nn.Module, variables: Variables, images: jax.Array) -> jax.Array:
    """[N, D]: what goes into the module `head`; the output, if the model has no classes."""
    return features_and_output(model, variables, images)[0]


def features_and_output(
    model: nn.Module, variables: Variables, images: jax.Array
) -> tuple[jax.Array, Any]:
    inputs = []

    def note(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.path == ("head",) and context.method_name == "__call__":
            inputs.append(args[0])
        return method(*args, **kwargs)

    with nn.intercept_methods(note):
        output = model.apply(variables, images, train=False)
    if not inputs and getattr(model, "num_classes", None):
        raise UserError("Features are taken before the last layer, which must be named `head`.")
    x = jnp.float32(inputs[0] if inputs else output)
    return x.reshape(len(x), -1, x.shape[-1]).mean(1), output  # A distilled model has two tokens.


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """[N, D], so that products are cosine similarities."""
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def vote(features: np.ndarray, labels: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """The class of each of `queries` [M, D], by the `count` nearest. The nearer weigh more."""
    if not (np.isfinite(features).all() and np.isfinite(queries).all()):
        return np.full(len(queries), -1)
    known, guesses = unit_length(features), list[Any]()
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        for row in unit_length(queries[start : start + _QUERIES_AT_ONCE]) @ known.T:
            nearest = np.argpartition(-row, count - 1)[:count]
            guesses.append(
                np.bincount(labels[nearest], np.exp(row[nearest] / _TEMPERATURE)).argmax()
            )
    return np.array(guesses)
