"""Activations on request: `model.apply(..., mutable="intermediates")`."""

import flax.linen as nn
from jax import Array


def is_inspected(module: nn.Module) -> bool:
    """Whether the caller asked for intermediates, so that no shortcut may skip any."""
    return module.is_mutable_collection("intermediates")


def expose(module: nn.Module, name: str, value: Array) -> None:
    """Sows `value` as a plain array, where Flax's default would wrap it in a tuple."""
    module.sow("intermediates", name, value, reduce_fn=lambda _, new: new, init_fn=lambda: None)
