"""Renames and rearranges arrays by a table. Every array must be taken by a rule."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import einops
import numpy as np

from vit_jax.errors import UserError, some
from vit_jax.weights.stored import Arrays


class Rule(NamedTuple):
    """One row of a table. It reads the same in both directions.

    Attributes:
      source: a name in the file, where `{anything}` stands for one part of a name.
      target: the name below "params/", with the same placeholders.
      layout: an einops pattern from the file's axes to ours; empty if they agree.
    """

    source: str
    target: str
    layout: str = ""


def under(source: str, target: str, rules: Iterable[Rule]) -> list[Rule]:
    """`rules`, with a prefix on each side."""
    return [Rule(source + rule.source, target + rule.target, rule.layout) for rule in rules]


def rename(arrays: Arrays, rules: Sequence[Rule], sizes: Mapping[str, int], file: str) -> Arrays:
    """`sizes` has the lengths of the axes that a layout splits off, such as `heads`."""
    patterns = [(_as_regex(rule.source), rule) for rule in rules]
    renamed: Arrays = {}
    unknown = []
    for name, array in arrays.items():
        matches = ((match, rule) for regex, rule in patterns if (match := regex.fullmatch(name)))
        if (found := next(matches, None)) is None:
            unknown.append(name)
            continue
        match, rule = found
        target = "params/" + rule.target.format(**match.groupdict())
        if target in renamed:
            raise UserError(f"{file} holds {target} under two names; the second is {name}.")
        renamed[target] = _rearrange(array, rule.layout, sizes, f"{name} in {file}")
    if unknown:
        raise UserError(f"{file} holds arrays that a ViT has no place for: {some(unknown)}.")
    return renamed


def required(arrays: Arrays, name: str, rank: int, file: str) -> np.ndarray:
    """An array that the architecture is read from."""
    if name not in arrays:
        raise UserError(f"{file} has no array for {name}, so it is not a whole ViT.")
    if arrays[name].ndim != rank or not arrays[name].size:
        raise UserError(f"{name} in {file} has the shape {arrays[name].shape}, not {rank} axes.")
    return arrays[name]


def split_positions(table: np.ndarray, grid: tuple[int, int], prefix: int, file: str) -> Arrays:
    """[prefix + h * w, D] -> the prefix tokens' rows, and the grid [h, w, D]."""
    if len(table) != prefix + grid[0] * grid[1]:
        raise UserError(
            f"{file} has {len(table)} positions, which is not {prefix} prefix token(s) and a "
            f"{grid[0]}x{grid[1]} grid."
        )
    arrays = {"params/positions/grid": table[prefix:].reshape(*grid, -1)}
    return arrays | {"params/positions/prefix": table[:prefix]} if prefix else arrays


def _as_regex(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/.]+)", re.escape(template)))


def _rearrange(array: np.ndarray, layout: str, sizes: Mapping[str, int], where: str) -> np.ndarray:
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise UserError(f"{where} holds {array.dtype}, not floating-point weights.")
    if layout:
        try:
            array = einops.rearrange(
                array, layout, **{k: v for k, v in sizes.items() if k in layout}
            )
        except einops.EinopsError:
            expected = layout.partition(" ->")[0]
            raise UserError(f"{where} has the shape {array.shape}, not [{expected}].") from None
    return array.astype(np.float32, copy=False)
