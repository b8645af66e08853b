"""Names for the leaves of a tree, such as `params/encoder/block_0/mlp/up/kernel`."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from vit_jax.core.errors import unknown

Variables = dict[str, Any]  # Flax collections: "params", and others such as "batch_stats".


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: Any) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replace_leaves(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """`tree`, with the leaves that `leaves` names replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), tree)


def is_within(name: str, globs: Iterable[str]) -> bool:
    """Whether one of `globs` matches `name`, or a module above it."""
    bare = (str(glob).rstrip("/") for glob in globs)
    return any(fnmatch.fnmatchcase(name, x) or fnmatch.fnmatchcase(name, f"{x}/*") for x in bare)


def select(names: Collection[str], globs: Iterable[str], field: str, hint: str = "") -> set[str]:
    """The parameters that a user's `globs` stand for. Each must match some."""
    for glob in globs:
        if not any(is_within(name, [glob]) for name in names):
            tops = ", ".join(sorted({name.partition("/")[0] for name in names}))
            advice = f"It matches no parameter. The model's parts are: {tops}. {hint}".strip()
            raise unknown(f"{field} pattern", glob, sorted({*modules_above(names), *names}), advice)
    return {name for name in names if is_within(name, globs)}


def modules_above(names: Iterable[str]) -> set[str]:
    paths = [name.split("/") for name in names]
    return {"/".join(path[:depth]) for path in paths for depth in range(1, len(path))}


def whole_modules(names: Collection[str], among: Iterable[str]) -> list[str]:
    """`names` in short: a module stands for its arrays if they include all that it has `among`."""
    shared = modules_above({*among} - {*names})
    tops = {min({*modules_above([name]) - shared, name}, key=len) for name in names}
    return sorted(tops, key=lambda top: re.sub(r"\d+", lambda number: number[0].zfill(4), top))
