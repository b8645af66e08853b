"""Reads and writes the `.npz` files of Google's vision_transformer and of big_vision."""

import dataclasses
import io
import itertools
import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.core.log import log
from vit_jax.core.registry import import_all
from vit_jax.data.memory import Memory
from vit_jax.data.sources.arrays import open_npz
from vit_jax.io.publishing import NPZ_MARK
from vit_jax.models.common.inheriting import computing_options
from vit_jax.models.common.registry import create_model
from vit_jax.models.formats.converting import check_kept
from vit_jax.weights.description import Arrays, Description, Stored
from vit_jax.weights.rules import Rule, rename_back

_UNSTATED = ("activation", "norm_eps")  # The format has no place for these options.
_PREFIXES = ("", "params/", "opt/target/", "img/", "params/img/")
_LONGEST_COMMENT = 2**16 - 1

Grid = tuple[int, int]


class Archive(NamedTuple):
    """The arrays that a `file` has below `prefix`. `grid` is None if it is not known."""

    file: str
    arrays: Arrays
    prefix: str
    grid: Grid | None
    notes: list[str]

    def grid_for(self, tokens: int) -> Grid:
        if self.grid:
            return self.grid
        side = math.isqrt(tokens)
        if not side or side * side != tokens:
            raise UserError(
                f"{self.file} has {tokens} patch positions, which is no square. Give its rows x "
                "columns as source_grid (--source-grid, or --config.init_grid)."
            )
        self.notes.append(f"Read its patches as a square grid, {side}x{side}.")
        return side, side


# By the name of the first kernel in a family's files.
READERS: dict[str, Callable[[Archive], Stored]] = {}


def read(path: Path, grid: Grid | None = None) -> Stored:
    """`grid` is the patches' rows and columns, which only this package's exports record."""
    found, prefix, notes, comment = _read_arrays(path)
    if not comment.startswith(NPZ_MARK):
        return _convert(Archive(str(path), found, prefix, grid, notes))
    with settings_of(path):
        description = Description.from_json(json.loads(comment.removeprefix(NPZ_MARK)))
        stored = _convert(Archive(str(path), found, prefix, grid or grid_of(description), notes))
    return dataclasses.replace(stored, description=description)


def pack(rules: list[Rule], description: Description, arrays: Arrays, approximate: bool) -> bytes:
    named = rename_back(arrays, rules, "npz")
    plain = _convert(Archive("the export", named, "", grid_of(description), [])).description
    check_kept(description, plain, "npz", spared=_UNSTATED)
    if not approximate:
        _check_same_arithmetic(description, plain)
    np.savez(file := io.BytesIO(), allow_pickle=False, **named)
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = _comment(description)
    return file.getvalue()


def grid_of(description: Description) -> Grid:
    pixels = create_model(description.model, 1, **description.options).strides[0]
    rows, columns = (-(-side // pixels) for side in description.preprocessing.resolution)
    return rows, columns


def mlp_rules(source: str, target: str) -> list[Rule]:
    return [
        Rule(f"{source}/Dense_0/{{leaf}}", f"{target}/up/{{leaf}}"),
        Rule(f"{source}/Dense_1/{{leaf}}", f"{target}/down/{{leaf}}"),
    ]


def _convert(archive: Archive) -> Stored:
    return next(read for kernel, read in READERS.items() if kernel in archive.arrays)(archive)


def _read_arrays(path: Path) -> tuple[Arrays, str, list[str], bytes]:
    """The model's arrays, the prefix that they lay below, a note on others, and the comment."""
    with open_npz(path, "a checkpoint") as archive:
        import_all("vit_jax.models")
        places = itertools.product(_PREFIXES, READERS)
        prefix = next((each for each, kernel in places if each + kernel in archive.names), None)
        if prefix is None:
            raise UserError(
                f"{path} has no {' or '.join(sorted(READERS))}, so it is none of Google's or "
                f"big_vision's files. It holds: {a_few(archive.names) or 'nothing'}."
            )
        names = [name for name in archive.names if name.startswith(prefix)]
        found = {name.removeprefix(prefix): archive.read(name) for name in names}
    # NumPy has no bfloat16, and stores it as two bytes of no type.
    arrays = {name: x.view(jnp.bfloat16) if x.dtype == "V2" else x for name, x in found.items()}
    others = [name for name in archive.names if not name.startswith(prefix)]
    notes = [f"Ignored what is not under {prefix}: {a_few(others, 3)}."] if others else []
    return arrays, prefix, notes, archive.comment


def _check_same_arithmetic(description: Description, plain: Description) -> None:
    ours, usual = computing_options(description), computing_options(plain)
    other = [f"{name}={ours[name]}" for name in _UNSTATED if ours.get(name) != usual.get(name)]
    if other:
        raise UserError(
            f"This model has {' and '.join(other)}, but Google's code takes the tanh GELU and "
            "1e-6, so it would compute other logits from an .npz. Take --format=transformers or "
            "native, or accept the difference with --approximate (in Python: approximate=True)."
        )


def _comment(description: Description) -> bytes:
    """The description as a zip comment. If too long, it drops its memory, and then its labels."""
    memory = description.memory
    holdout = memory and memory.holdout_only()
    smaller: list[tuple[str, dict[str, Any]]] = [
        ("the list of what the model was trained on", dict(memory=holdout)),
        ("the list of what it held out", dict(memory=memory and Memory(is_partial=True))),
        (f"the names of {description.num_classes:,} classes", dict(labels=None)),
    ]
    for lost, change in smaller:
        if len(comment := _as_comment(description)) <= _LONGEST_COMMENT:
            return comment
        if any(getattr(description, field) for field in change):
            log.warning(f"An .npz has no room for {lost}.")
        description = description.replace(**change)
    return _as_comment(description)


def _as_comment(description: Description) -> bytes:
    """For the zip file's comment, where no other reader trips over it."""
    return NPZ_MARK + json.dumps(description.to_json(), separators=(",", ":")).encode()
