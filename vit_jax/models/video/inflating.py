"""Turns an image ViT's arrays into a video model's, which starts as near to it as it can."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.weights.adapt import Adaptation
from vit_jax.weights.description import Arrays


def inflate(fit: Adaptation, frames: int, method: str) -> None:
    """Adds the arrays that follow from the source's, and names the parts that start afresh."""
    arrays, wanted = fit.arrays, fit.wanted
    kernel, grid = fit.name("embedding/kernel"), fit.name("positions/grid")
    if method == "random":
        fit.reset("embedding/kernel")
    else:
        central = np.arange(frames) == frames // 2
        shares = central if method == "central" else np.full(frames, 1 / frames)
        arrays[kernel] = np.multiply.outer(shares.astype(np.float32), arrays[kernel])
        if frames > 1:
            fit.notes.append(f"Made tubelets of {frames} frames from the patches ({method}).")
    if grid in arrays and grid in wanted and wanted[grid].ndim == 4:
        arrays[grid] = np.repeat(arrays[grid][None], wanted[grid].shape[0], 0)
    if added := _added_attention(arrays, wanted):
        arrays |= added
        fit.notes.append(
            "Each added attention is a copy of its block's, whose output starts at zero."
        )
    if any(name.startswith(fit.name("temporal/")) for name in wanted):
        fit.allow("temporal")
        fit.keep_head = False
    if (times := fit.name("time_positions/grid")) in wanted:
        arrays[times] = np.zeros(wanted[times].shape, np.float32)


def _added_attention(arrays: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """Only the last layer of a branch is zero: two in a row would never get a gradient."""
    added = {}
    for name, leaf in wanted.items():
        match = re.fullmatch(r"(.*/encoder/block_\d+/)([a-z]+)_(attention.*|gate/.*)", name)
        if match and match[1] + "attention/out/kernel" in arrays:
            block, grouping, part = match.groups()
            last = "gate/" if f"{block}{grouping}_gate/kernel" in wanted else "attention/out/"
            is_zero = part.startswith(last) or block + part not in arrays
            added[name] = np.zeros(leaf.shape, np.float32) if is_zero else arrays[block + part]
    return added
