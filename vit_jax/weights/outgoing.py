"""What the writers of other libraries' files share."""

import dataclasses
from collections.abc import Collection

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.layers.embeddings import sincos_2d
from vit_jax.models import registry
from vit_jax.models.video import VideoViT
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.npz import grid_of
from vit_jax.weights.rules import POSITION_TABLE
from vit_jax.weights.stored import GRID, Arrays, Description

_PREFIX = "params/positions/prefix"
_ONLY_AT_THE_START = ("layer_scale", "position_resize", "temporal_depth")  # Arrays tell these.


def with_position_table(known: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Others keep one flat table, and have no sinusoids: those become a table's values."""
    options, arrays = computing_options(known), dict(arrays)
    if options.get("positions") == "sincos2d" and not registry.is_kind(known.model, VideoViT):
        prefix = sum(name.endswith("_token") for name in arrays)
        arrays[POSITION_TABLE] = sincos_2d(grid_of(known), options["width"], prefix)
        known = dataclasses.replace(known, options={**known.options, "positions": "learned"})
    elif GRID in arrays:
        parts = [arrays.pop(name) for name in (_PREFIX, GRID) if name in arrays]
        arrays[POSITION_TABLE] = np.concatenate([x.reshape(-1, x.shape[-1]) for x in parts])
    return known, arrays


def check_kept(
    ours: Description, theirs: Description, format: str, spared: Collection[str] = ()
) -> None:
    """`theirs` is what reading the export gives. A lost option would change the logits unseen."""
    before, after = computing_options(ours), computing_options(theirs)
    names = (name for name in before if name not in (*_ONLY_AT_THE_START, *spared))
    if lost := [f"{name}={before[name]!r}" for name in names if before[name] != after.get(name)]:
        raise cannot_hold(format, f"{ours.model} with {a_few(lost)}")


def cannot_hold(format: str, what: str) -> UserError:
    return UserError(f"The format {format} cannot hold this {what}. native and stablehlo can.")
