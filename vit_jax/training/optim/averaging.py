"""An exponential moving average of the weights.

The average stands in the state's `variables`, so evaluation and every reader of a checkpoint get
it without knowing. The weights that the optimizer moves are part of the optimizer's state.
"""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from vit_jax.core.trees import Variables, named_leaves

LIVE = "live"  # Their name there.


def averaged_leaves(variables: Variables, trainable: Collection[str]) -> dict[str, jax.Array]:
    """The trained parameters, and BatchNorm's statistics, which must suit them."""
    names = {f"params/{name}" for name in trainable}
    return {
        name: leaf
        for name, leaf in named_leaves(variables).items()
        if name in names or name.startswith("batch_stats/")
    }


def move_towards(
    average: Variables, live: Mapping[str, jax.Array], decay: float, steps: jax.Array
) -> dict[str, jax.Array]:
    """Corrected as Adam's moments are, so that the initial weights have no share in it."""
    share = (1 - decay) / -jnp.expm1(steps * math.log(decay))
    before = named_leaves(average)
    return {
        name: (before[name] + share * (x - before[name])).astype(x.dtype)
        for name, x in live.items()
    }
