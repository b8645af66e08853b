"""Holds the blocks of a scanned model as one array each, `block_*`, while it trains.

The step then updates 16 arrays and not 768, which for ViT-G is most of the time to compile. Tasks,
evaluators and checkpoints see only `block_0`, `block_1` and so on.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from vit_jax.core.trees import Variables

STACK = "block_*"


def stack_blocks(tree: Any) -> Any:
    """Wherever a module has nothing but blocks, all alike."""
    if not isinstance(tree, Mapping):
        return tree
    blocks = [tree.get(_block(STACK, index)) for index in range(len(tree))]
    shapes = [jax.tree.map(jnp.shape, block) for block in blocks]
    if blocks and blocks[0] is not None and all(each == shapes[0] for each in shapes):
        return {STACK: jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)}
    return {name: stack_blocks(child) for name, child in tree.items()}


def unstack_blocks(tree: Any) -> Any:
    """Of arrays, or of their shapes and shardings."""
    if not isinstance(tree, Mapping):
        return tree
    if STACK not in tree:
        return {name: unstack_blocks(child) for name, child in tree.items()}
    leaves, structure = jax.tree.flatten(tree[STACK])
    blocks = zip(*map(_split, leaves), strict=True)
    return {
        _block(STACK, index): jax.tree.unflatten(structure, each)
        for index, each in enumerate(blocks)
    }


def unstacked(variables: Variables) -> Variables:
    """Under jit this is free, since the compiler cancels it against the model's own stacking."""
    return {**variables, "params": unstack_blocks(variables["params"])}


def unstack_named(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a flat dict, in which an optimizer's state has its parameter's name."""
    return {
        _block(name, index): part
        for name, array in arrays.items()
        for index, part in enumerate(_split(array) if STACK in name else [array])
    }


def stack_named(arrays: dict[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `unstack_named(like)`, and empties `arrays` so that memory does not double."""

    def take(name: str, wanted: Any) -> Any:
        if STACK not in name:
            return arrays.pop(name)
        parts = [arrays.pop(_block(name, index)) for index in range(wanted.shape[0])]
        return _stacker(wanted.sharding)(parts)

    return {name: take(name, wanted) for name, wanted in like.items()}


def _block(name: str, index: int) -> str:
    return name.replace(STACK, f"block_{index}")


def _split(array: Any) -> Any:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.unstack(array)
    where = NamedSharding(array.sharding.mesh, PartitionSpec(*array.sharding.spec[1:]))
    return [jax.ShapeDtypeStruct(array.shape[1:], array.dtype, sharding=where)] * array.shape[0]


@functools.cache
def _stacker(sharding: NamedSharding) -> Any:
    return jax.jit(jnp.stack, out_shardings=sharding)
