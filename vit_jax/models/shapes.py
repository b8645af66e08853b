"""What can be known of a model without running it: shapes, parameters and multiply-adds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp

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
    return Size(params, _count_macs(jaxpr.jaxpr))


def _count_macs(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        settings = equation.params
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = settings["dimension_numbers"]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += equation.outvars[0].aval.size * length
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            outputs = kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * kernel.size // outputs
        trips = settings["length"] if equation.primitive.name == "scan" else 1
        total += trips * sum(map(_count_macs, jax.extend.core.jaxprs_in_params(settings)))
    return total
