"""Which kernels a run with LoRA adapts, and what it trains in their place."""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, named_leaves, select
from vit_jax.layers import low_rank
from vit_jax.layers.roles import Roles
from vit_jax.runtime.compiling import jit_exact
from vit_jax.training.optim.freezing import trainable_names
from vit_jax.training.optim.optimizers import input_axes


def with_adapters(
    variables: Variables, config: ConfigDict, roles: Roles, key: jax.Array
) -> Variables:
    """They start as the paper's code starts them, and so change nothing at first."""
    params, rank = named_leaves(variables["params"]), config.lora.rank
    sizes = _matrix_sizes(params, config, roles.among(params))
    rows = np.cumsum([inputs for inputs, _ in sizes.values()])
    # One draw for all, since each takes long to compile.
    draws = jnp.split(jax.random.uniform(key, (rows[-1], rank), minval=-1), rows[:-1])
    for (name, (inputs, outputs)), draw in zip(sizes.items(), draws, strict=True):
        down, up = _adapters(name)
        params |= {down: draw * inputs**-0.5, up: jnp.zeros((rank, outputs))}
    scale = {"scale": jnp.float32(config.lora.alpha / rank)}
    return variables | {"params": unflatten_dict(params, sep="/"), low_rank.COLLECTION: scale}


def trained_for(
    wanted: Iterable[str], names: Collection[str], config: ConfigDict, roles: Roles
) -> set[str]:
    """What is trained in the place of the parameters `wanted`. `names` has the adapters too."""
    if not config.lora.rank:
        return set(wanted)
    own = {name for name in wanted if not low_rank.is_adapter(name)}
    adapters = {adapter for name in own for adapter in _adapters(name) if adapter in names}
    return adapters | (own & _trained_whole(names, config, roles))


def summed_in_place(parts: low_rank.Parts) -> Any:
    """For `merged` outside jit: sharded as the kernel is. It takes shapes too."""
    if isinstance(parts.frozen, jax.ShapeDtypeStruct):
        return parts.frozen
    return _summer(parts.frozen.sharding)(parts)


@functools.cache
def _summer(sharding: jax.sharding.Sharding) -> Any:
    return jit_exact(low_rank.Parts.summed, out_shardings=sharding)


def _adapters(name: str) -> list[str]:
    module, _, leaf = name.rpartition("/")
    layers = (low_rank.DOWN, low_rank.UP) if leaf == "kernel" else ()
    return [f"{module}/{layer}/kernel".lstrip("/") for layer in layers]


def _trained_whole(names: Collection[str], config: ConfigDict, roles: Roles) -> set[str]:
    return {*filter(roles.in_head, names), *select(names, config.lora.whole, "lora.whole")}


def _matrix_sizes(
    params: dict[str, Any], config: ConfigDict, roles: Roles
) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each kernel that is to be adapted."""
    chosen = select(params, config.lora.params, "lora.params")
    chosen &= {*trainable_names(params, config.frozen or (), roles)}
    sizes = {}
    for name in sorted(filter(_adapters, chosen - _trained_whole(params, config, roles))):
        kernel = params[name]
        inputs = math.prod(kernel.shape[axis] for axis in input_axes(name, kernel.ndim))
        if config.lora.rank * (inputs + kernel.size // inputs) < kernel.size:
            sizes[name] = inputs, kernel.size // inputs
    if not sizes:
        raise UserError(
            "LoRA finds nothing to adapt. It takes the arrays named `kernel` in lora.params that "
            "are not frozen, not in the head, and larger than an adapter of lora.rank."
        )
    return sizes
