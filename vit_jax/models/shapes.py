"""What can be known of a model without running it: shapes, parameters and multiply-adds."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.macs import count_macs
from vit_jax.trees import Variables

ImageShape = tuple[int, int, int]


class Size(NamedTuple):
    params: int
    macs: int  # Multiply-adds of all matrix products and convolutions, for one image.


def initializer(model: nn.Module, image: ImageShape) -> Callable[[jax.Array], Variables]:
    """key -> fresh variables for images of shape (H, W, C)."""
    return lambda key: dict(model.init(key, jnp.zeros((1, *image)), train=False))


def abstract_variables(model: nn.Module, image: ImageShape) -> Variables:
    return jax.eval_shape(lambda: initializer(model, image)(jax.random.key(0)))


def measure(model: nn.Module, image: ImageShape) -> Size:
    """Counts as the papers do: initialisation runs every block on every token, with no shortcut."""
    trace = jax.make_jaxpr(lambda: initializer(model, image)(jax.random.key(0)), return_shape=True)
    jaxpr, variables = trace()
    params = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    return Size(params, count_macs(jaxpr.jaxpr))
