"""A trained model that a run consults, and never changes.

Its arrays are a collection of the run's variables, which the trainer shards and saves. So a resume
does not need its source.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.trees import Variables, named_leaves
from vit_jax.layers.intermediates import IMITATED
from vit_jax.models.common import shapes
from vit_jax.tasks.common.predictor import Predictor, find_predictor
from vit_jax.weights.description import TEACHER, Arrays, Description

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # As the decoder turns colour to grey.


@dataclasses.dataclass
class Consulted:
    description: Description
    dtype: str

    def __post_init__(self) -> None:
        self.model = find_predictor(self.description).create_model(self.description, self.dtype)

    @staticmethod
    def arrays_of(net: Predictor) -> Arrays:
        """By their names in the run."""
        return {f"{TEACHER}/{k}": x for k, x in named_leaves(jax.device_get(net.variables)).items()}

    def to_json(self) -> dict[str, Any]:
        return self.description.to_json()

    def fresh(self, key: Array) -> Variables:
        return shapes.initializer(self.model, self.description.input_shape)(key)

    def placeholders(self) -> Variables:
        abstract = shapes.abstract_variables(self.model, self.description.input_shape)
        return jax.tree.map(jnp.zeros_like, abstract)

    def answer(self, variables: Variables, *inputs: Array, layers: bool) -> tuple[Any, Variables]:
        """Its output, and with `layers` the collection `IMITATED`, which rules out shortcuts."""
        output, shown = self.model.apply(
            variables, *inputs, train=False, mutable=[IMITATED] * layers
        )
        return output, shown.get(IMITATED, {})

    def seen(self, pixels: Array, shape: tuple[int, ...] | None = None) -> Array:
        """[N, H, W, C] from 0 to 255, in its normalisation, and in its own shape or that one."""
        view, images = self.description.preprocessing, pixels.astype(jnp.float32)
        if images.shape[-1] > view.channels:
            images = (images[..., None] * _LUMA).sum(-2)
        images = jax.image.resize(images, (len(images), *(shape or view.shape)), view.interpolation)
        return view.normalize(images.clip(0, 255))


def without_teacher(variables: Variables) -> Variables:
    return {name: tree for name, tree in variables.items() if name != TEACHER}
