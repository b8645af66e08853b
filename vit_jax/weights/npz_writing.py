"""Writes the `.npz` that Google's vision_transformer and timm read."""

import dataclasses
import io
import zipfile
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.memory import Memory
from vit_jax.models import registry
from vit_jax.models.hybrid import HybridViT
from vit_jax.models.mixer import Mixer
from vit_jax.models.vit import ViT
from vit_jax.weights import npz, npz_tables
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.outgoing import cannot_hold, check_kept, with_position_table
from vit_jax.weights.rules import rename_back
from vit_jax.weights.stored import Arrays, Description

_TABLES = {HybridViT: npz_tables.HYBRID, ViT: npz_tables.VIT, Mixer: npz_tables.MIXER}
_LONGEST_COMMENT = 2**16 - 1


def pack(known: Description, arrays: Arrays, *, approximate: bool) -> bytes:
    rules = next((x for kind, x in _TABLES.items() if registry.is_kind(known.model, kind)), None)
    if rules is None or known.segmenting or known.preprocessing.kind != "image":
        raise cannot_hold("npz", f"{known.model}, but only a ViT, a hybrid or a Mixer")
    known, arrays = with_position_table(known, arrays)
    named = rename_back(arrays, rules, "npz")
    grid = npz.grid_of(known)
    plain = npz.from_arrays(named, grid, "the export", []).description
    check_kept(known, plain, "npz", spared=npz.UNSTATED)
    if not approximate:
        _check_same_arithmetic(known, plain)
    np.savez(file := io.BytesIO(), allow_pickle=False, **named)
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = _comment(known)
    return file.getvalue()


def _check_same_arithmetic(known: Description, plain: Description) -> None:
    ours, usual = computing_options(known), computing_options(plain)
    other = [f"{name}={ours[name]}" for name in npz.UNSTATED if ours.get(name) != usual.get(name)]
    if other:
        raise UserError(
            f"This model has {' and '.join(other)}, but Google's code takes the tanh GELU and "
            "1e-6, so it would compute other logits from an .npz. Take --format=transformers or "
            "native, or accept the difference with --approximate (in Python: approximate=True)."
        )


def _comment(known: Description) -> bytes:
    """It gives up what the model was trained on, and then its labels, until the rest fits."""
    memory = known.memory and known.memory.holdout_only()
    smaller: list[tuple[str, dict[str, Any]]] = [
        ("the list of what the model was trained on", dict(memory=memory)),
        ("the list of what it held out", dict(memory=known.memory and Memory(is_partial=True))),
        (f"the names of {known.num_classes:,} classes", dict(labels=None)),
    ]
    for lost, change in smaller:
        if len(comment := npz.as_comment(known)) <= _LONGEST_COMMENT:
            return comment
        if any(getattr(known, field) for field in change):
            log.warning(f"An .npz has no room for {lost}.")
        known = dataclasses.replace(known, **change)
    return npz.as_comment(known)
