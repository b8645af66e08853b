"""What layers tell besides their output: losses, metrics, and activations on request."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array

LOSSES = "losses"  # A layer sows a loss of its own into this collection, as a mean over its rows.
METRICS = "metrics"  # And into this one a number to log. Layers that share a name are averaged.
SOWN = (LOSSES, METRICS)
IMITATED = "imitated"  # What a student learns of its teacher's layers.


def mean_metrics(sown: Mapping[str, Any]) -> dict[str, Array]:
    by_name: dict[str, list[Array]] = {}
    for path, values in flatten_dict(dict(sown)).items():
        by_name.setdefault(path[-1], []).extend(map(jnp.mean, values))
    return {name: jnp.stack(values).mean() for name, values in by_name.items()}


def is_inspected(module: nn.Module) -> bool:
    """Whether the caller asked for intermediates, so that no shortcut may skip any."""
    is_imitated = module.is_mutable_collection(IMITATED) and not module.is_initializing()
    return is_imitated or module.is_mutable_collection("intermediates")


def show_to_imitate(module: nn.Module, name: str, value: Any) -> None:
    if not module.is_initializing():
        module.sow(IMITATED, name, value)


def expose(module: nn.Module, name: str, value: Array) -> None:
    """Sows `value` as a plain array, where Flax's default would wrap it in a tuple."""
    module.sow("intermediates", name, value, reduce_fn=lambda _, new: new, init_fn=lambda: None)
