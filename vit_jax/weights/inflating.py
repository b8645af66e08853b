"""Turns an image ViT's arrays into a video model's, which starts as near to it as it can."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.models import registry
from vit_jax.models.hybrid import HybridViT
from vit_jax.models.video import VideoViT
from vit_jax.models.vit import ViT
from vit_jax.weights.stored import GRID, HEAD, Arrays, Description, Stored

_KERNEL, _TEMPORAL = "params/embedding/kernel", "params/temporal/"


def check_source(source: Description, model: str) -> None:
    is_vit = registry.is_kind(source.model, ViT) and not registry.is_kind(source.model, HybridViT)
    if registry.is_kind(model, VideoViT) and not is_vit:
        raise UserError(f"{model} starts from a ViT, a DeiT or DINOv2, not from a {source.model}.")
    if registry.is_kind(source.model, VideoViT) and not registry.is_kind(model, VideoViT):
        raise UserError(f"The weights are of the video model {source.model}, unlike {model}.")


def inflate(
    stored: Stored, wanted: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[Stored, tuple[str, ...]]:
    """With the arrays of `wanted` that follow from its own, and the parts that start afresh."""
    arrays, notes = dict(stored.arrays), list(stored.notes)
    fresh: tuple[str, ...] = ()
    frames, method = options["tubelet"], options["tubelet_init"]
    kernel = arrays.pop(_KERNEL)
    if method == "random":
        fresh += (_KERNEL,)
    else:
        central = np.arange(frames) == frames // 2
        shares = central if method == "central" else np.full(frames, 1 / frames)
        arrays[_KERNEL] = np.multiply.outer(shares.astype(np.float32), kernel)
        notes += [f"Made tubelets of {frames} frames from the patches ({method})."] * (frames > 1)
    if GRID in arrays and GRID in wanted and wanted[GRID].ndim == 4:
        arrays[GRID] = np.repeat(arrays[GRID][None], wanted[GRID].shape[0], 0)
    if added := _added_attention(arrays, wanted):
        notes.append("Each added attention is a copy of its block's, whose output starts at zero.")
    if any(name.startswith(_TEMPORAL) for name in wanted):
        fresh += (_TEMPORAL, HEAD)
    if (times := "params/time_positions/grid") in wanted:
        added[times] = np.zeros(wanted[times].shape, np.float32)
    return dataclasses.replace(stored, arrays=arrays | added, notes=tuple(notes)), fresh


def _added_attention(arrays: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """Only the last layer of a branch is zero: two in a row would never get a gradient."""
    added = {}
    for name, leaf in wanted.items():
        match = re.fullmatch(r"(params/encoder/block_\d+/)([a-z]+)_(attention.*|gate/.*)", name)
        if match and match[1] + "attention/out/kernel" in arrays:
            block, grouping, part = match.groups()
            last = "gate/" if f"{block}{grouping}_gate/kernel" in wanted else "attention/out/"
            is_zero = part.startswith(last) or block + part not in arrays
            added[name] = np.zeros(leaf.shape, np.float32) if is_zero else arrays[block + part]
    return added
