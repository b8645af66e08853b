"""What all pose models take and give."""

import abc
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.linear import Linear
from vit_jax.models.common.model import Model

REFERENCE = "reference"  # The collection of what the training data decides, such as the mean pose.

Poses = dict[str, Array]  # `joints` [N, J, 3] in metres, and perhaps more.
Losses = dict[str, Array]  # [N] each, with their weights.


class PoseModel(Model, abc.ABC):
    """Within, lengths are in units of the mean pose's size, so that a hand and a body learn alike.

    A subclass defines `__call__`, which gives `Poses`.
    """

    gives = "poses"
    class_layers = ()

    joints: Count = 21

    def reference(self, name: str, *shape: int) -> Array:
        return self.variable(REFERENCE, name, jnp.ones, shape).value

    def losses(self, inputs: Array, wanted: Poses, train: bool = False) -> Losses:
        found = self(inputs, train)
        return self.criterion(found, wanted, dict(self.variables[REFERENCE]))

    @staticmethod
    @abc.abstractmethod
    def criterion(found: Poses, wanted: Poses, reference: Poses) -> Losses:
        """Compares what was `found` with a batch's poses."""


def coordinates(x: Array, name: str, count: Any = 3) -> Array:
    """A last layer in float32, which starts near zero."""
    return Linear(count, kernel_init=nn.initializers.normal(1e-3), dtype=jnp.float32, name=name)(x)


def from_root(points: Array, joints: Array) -> Array:
    return points - joints[:, :1]
