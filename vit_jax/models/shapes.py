"""What can be known of a model without running it: shapes, parameters and multiply-adds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.core.trees import Variables
from vit_jax.models.backbone import Backbone
from vit_jax.runtime.macs import count_macs

InputShape = tuple[int, ...] | Mapping[str, tuple[int, ...]]  # Of one example.


class Size(NamedTuple):
    params: int
    macs: int  # Multiply-adds of all matrix products and convolutions, for one example.


def zeros(shape: InputShape) -> Any:
    """A batch of one."""
    if isinstance(shape, Mapping):
        return {name: zeros(each) for name, each in shape.items()}
    return jnp.zeros((1, *shape))


def initializer(model: nn.Module, shape: InputShape) -> Callable[[jax.Array], Variables]:
    """key -> fresh variables for inputs of `shape`, such as (H, W, C)."""
    return lambda key: dict(model.init(key, zeros(shape), train=False))


def abstract_variables(model: nn.Module, shape: InputShape) -> Variables:
    return jax.eval_shape(lambda: initializer(model, shape)(jax.random.key(0)))


def measure(model: nn.Module, shape: InputShape | None = None) -> Size:
    """Counts as the papers do: initialisation runs every block on every token, with no shortcut."""
    init = initializer(model, shape or getattr(model, "usual_shape", Backbone.usual_shape))
    trace = jax.make_jaxpr(lambda: init(jax.random.key(0)), return_shape=True)
    jaxpr, variables = trace()
    params = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    return Size(params, count_macs(jaxpr.jaxpr))
