"""Reads the `.npz` files of Google's vision_transformer (AugReg too) and of big_vision."""

import dataclasses
import itertools
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.sources.arrays import open_npz
from vit_jax.io import limits
from vit_jax.io.publishing import NPZ_MARK
from vit_jax.models import create_model, hybrid, mixer, vit
from vit_jax.models.options import named
from vit_jax.weights import npz_tables
from vit_jax.weights.importing import imported
from vit_jax.weights.rules import POSITION_TABLE, count, rename, required, with_position_grid
from vit_jax.weights.stored import Arrays, Description, Stored

UNSTATED = ("activation", "norm_eps")  # No array tells these.
_PREFIXES = ("", "params/", "opt/target/", "img/", "params/img/")
_FIRST_KERNELS = ("embedding/kernel", "stem/kernel")  # Of a ViT or a hybrid, and of a Mixer.

Grid = tuple[int, int]


def read(path: Path, grid: Grid | None = None) -> Stored:
    """`grid` is the patches' rows and columns, which only this package's exports record."""
    found, prefix, notes, comment = _read_arrays(path)
    if not comment.startswith(NPZ_MARK):
        stored = from_arrays(found, grid, str(path), notes)
        return _cropping(stored) if _is_big_vision_classifier(found, prefix) else stored
    with settings_of(path):
        known = Description.from_json(json.loads(comment.removeprefix(NPZ_MARK)))
        stored = from_arrays(found, grid or grid_of(known), str(path), notes)
    return dataclasses.replace(stored, description=known)


def from_arrays(found: Arrays, grid: Grid | None, file: str, notes: list[str]) -> Stored:
    return (_read_mixer if "stem/kernel" in found else _read_vit)(found, grid, file, notes)


def as_comment(known: Description) -> bytes:
    """For the zip file's comment, where no other reader trips over it."""
    return NPZ_MARK + json.dumps(known.to_json(), separators=(",", ":")).encode()


def grid_of(known: Description) -> Grid:
    model = create_model(known.model, 1, **known.options)
    pixels = model.patch_pixels if isinstance(model, vit.ViT) else model.patch_size
    rows, columns = (-(-side // pixels) for side in known.picture.resolution)
    return rows, columns


def _is_big_vision_classifier(found: Arrays, prefix: str) -> bool:
    """Google's own code, and big_vision's image-text models, resize the whole image instead."""
    is_googles = "stem/kernel" in found or any("/posembed_input/" in name for name in found)
    is_tower = "img/" in prefix or ("MAPHead_0/probe" in found and "head/kernel" not in found)
    return not (is_googles or is_tower)


def _cropping(stored: Stored) -> Stored:
    """As big_vision's configs evaluate: 224 px of 256, and after its transfer, 384 of 448."""
    view = stored.description.picture
    share = 384 / 448 if min(view.resolution) >= 384 else 224 / 256
    view = dataclasses.replace(view, crop_fraction=share)
    return dataclasses.replace(
        stored,
        description=dataclasses.replace(stored.description, preprocessing=view),
        notes=(*stored.notes, f"Images are cropped centrally to {share:.3f}, as in big_vision."),
    )


def _read_vit(found: Arrays, grid: Grid | None, file: str, notes: list[str]) -> Stored:
    is_hybrid = "conv_root/kernel" in found
    arrays = rename(_unstack(found), npz_tables.HYBRID if is_hybrid else npz_tables.VIT, {}, file)
    options = _architecture(arrays, file)
    patch, _, channels, width = arrays["params/embedding/kernel"].shape
    name = vit.name_of(options)
    if is_hybrid:
        channels, stem_width = required(arrays, "params/stem/embedding/kernel", 4, file).shape[2:]
        stages = range(count(arrays, "stem/encoder/stage_", file))
        depths = tuple(count(arrays, f"stem/encoder/stage_{n}_block_", file) for n in stages)
        options |= dict(stem_width=stem_width, stem_depths=depths)
        name = named(hybrid.MODELS, options, "hybrid")
        patch *= hybrid.stride(options["stem_depths"])

    if POSITION_TABLE in arrays:
        rows = len(required(arrays, POSITION_TABLE, 2, file))
        # big_vision adds positions before the class token, unless the file is an old one.
        has_token = options["pool"] == "token"
        tokens = grid[0] * grid[1] if grid else math.isqrt(rows) ** 2
        prefix = int(has_token and ("pos_embedding" not in found or rows != tokens))
        grid = grid or _square_grid(rows - prefix, file, notes)
        arrays = with_position_grid(arrays, grid, prefix, file)
        if has_token and not prefix:
            arrays["params/positions/prefix"] = np.zeros((1, width), np.float32)
    elif grid is None:
        grid = (max(224 // patch, 1),) * 2
        notes.append("It has no positions, so 2D sinusoids at 224 px are assumed.")
    preprocessing = Preprocessing((grid[0] * patch, grid[1] * patch), channels)
    return imported(file, name, options, arrays, preprocessing, notes)


def _read_mixer(found: Arrays, grid: Grid | None, file: str, notes: list[str]) -> Stored:
    arrays = rename(found, npz_tables.MIXER, {}, file)
    patch, _, channels, width = required(arrays, "params/embedding/kernel", 4, file).shape
    tokens, hidden = required(arrays, "params/encoder/block_0/token_mlp/up/kernel", 2, file).shape
    options = dict(
        patch_size=patch,
        width=width,
        depth=count(arrays, "encoder/block_", file),
        token_mlp_dim=hidden,
        mlp_dim=required(arrays, "params/encoder/block_0/mlp/up/kernel", 2, file).shape[1],
    )
    grid = grid or _square_grid(tokens, file, notes)
    if grid[0] * grid[1] != tokens:
        raise UserError(f"{file} mixes {tokens} patches, which is no {grid[0]}x{grid[1]} grid.")
    preprocessing = Preprocessing((grid[0] * patch, grid[1] * patch), channels)
    name = named(mixer.MODELS, options, "mixer")
    return imported(file, name, options, arrays, preprocessing, notes)


def _read_arrays(path: Path) -> tuple[Arrays, str, list[str], bytes]:
    """The model's arrays, the prefix that they lay below, a note on others, and the comment."""
    with open_npz(path, "a checkpoint") as archive:
        places = itertools.product(_PREFIXES, _FIRST_KERNELS)
        prefix = next((each for each, kernel in places if each + kernel in archive.names), None)
        if prefix is None:
            raise UserError(
                f"{path} has no {' or '.join(_FIRST_KERNELS)}, so it is none of the .npz files "
                "that can be imported: Google's and big_vision's ViT, hybrid ViT and MLP-Mixer. "
                f"It holds: {a_few(archive.names) or 'nothing'}."
            )
        found = {
            n.removeprefix(prefix): archive.read(n) for n in archive.names if n.startswith(prefix)
        }
    # NumPy has no bfloat16, and stores it as two bytes of no type.
    arrays = {name: x.view(jnp.bfloat16) if x.dtype == "V2" else x for name, x in found.items()}
    others = [name for name in archive.names if not name.startswith(prefix)]
    notes = [f"Ignored what is not under {prefix}: {a_few(others, 3)}."] if others else []
    return arrays, prefix, notes, archive.comment


def _unstack(arrays: Arrays) -> Arrays:
    """big_vision's scanned models hold all blocks in one array."""
    plain = {name: array for name, array in arrays.items() if "/encoderblock/" not in name}
    return plain | {
        name.replace("/encoderblock/", f"/encoderblock_{n}/"): layer
        for name in arrays.keys() - plain.keys()
        for n, layer in enumerate(np.atleast_1d(arrays[name])[: limits.BLOCKS + 1])
    }


def _architecture(arrays: Arrays, file: str) -> dict[str, Any]:
    def shape(name: str, rank: int) -> tuple[int, ...]:
        return required(arrays, f"params/{name}", rank, file).shape

    def has(name: str) -> bool:
        return f"params/{name}" in arrays

    patch, _, _, width = shape("embedding/kernel", 4)
    return dict(
        patch_size=patch,
        width=width,
        depth=count(arrays, "encoder/block_", file),
        heads=shape("encoder/block_0/attention/query/kernel", 3)[1],
        mlp_dim=shape("encoder/block_0/mlp/up/kernel", 2)[1],
        pool="attention" if has("pool/probe") else "token" if has("class_token") else "average",
        positions="learned" if POSITION_TABLE in arrays else "sincos2d",
        pre_logits=shape("pre_logits/kernel", 2)[1] if has("pre_logits/kernel") else 0,
        position_resize="bilinear",
        activation="gelu_tanh",
        norm_eps=1e-6,
    )


def _square_grid(tokens: int, file: str, notes: list[str]) -> Grid:
    side = math.isqrt(tokens)
    if not side or side * side != tokens:
        raise UserError(
            f"{file} has {tokens} patch positions, which is no square. Give its rows x columns as "
            "source_grid (--source-grid, or --config.init_grid)."
        )
    notes.append(f"Read its patches as a square grid, {side}x{side}.")
    return side, side
