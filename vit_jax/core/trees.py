"""Names for the leaves of a tree, such as `params/encoder/block_0/mlp/up/kernel`."""

from collections.abc import Mapping
from typing import Any

import jax

Variables = dict[str, Any]  # Flax collections: "params", and others such as "batch_stats".


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: Any) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replace_leaves(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """`tree`, with the leaves that `leaves` names replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), tree)
