"""Reads the `.npz` files of Google's vision_transformer (AugReg too) and of big_vision."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError, some
from vit_jax.models import vit
from vit_jax.weights.rules import Rule, rename, required, split_positions, under
from vit_jax.weights.stored import HEAD, Arrays, Description, Stored

_PREFIXES = ("", "params/", "opt/target/", "img/", "params/img/")
_TABLE = "params/positions/table"


def _attention_and_mlp(attention: int, norm: int, mlp: int) -> list[Rule]:
    return [
        Rule(
            f"MultiHeadDotProductAttention_{attention}/{{part}}/{{leaf}}", "attention/{part}/{leaf}"
        ),
        Rule(f"LayerNorm_{norm}/{{leaf}}", "mlp_norm/{leaf}"),
        Rule(f"MlpBlock_{mlp}/Dense_0/{{leaf}}", "mlp/up/{leaf}"),
        Rule(f"MlpBlock_{mlp}/Dense_1/{{leaf}}", "mlp/down/{leaf}"),
    ]


RULES = [
    Rule("embedding/{leaf}", "embedding/{leaf}"),
    Rule("cls", "class_token", "1 1 width -> 1 width"),
    *(
        Rule(f"{place}pos_embedding", "positions/table", "1 tokens width -> tokens width")
        for place in ("Transformer/posembed_input/", "Transformer/", "")
    ),
    *under(
        "Transformer/encoderblock_{n}/",
        "encoder/block_{n}/",
        [
            Rule("LayerNorm_0/{leaf}", "attention_norm/{leaf}"),
            *_attention_and_mlp(attention=1, norm=2, mlp=3),  # Older files.
            *_attention_and_mlp(attention=0, norm=1, mlp=0),
        ],
    ),
    Rule("Transformer/encoder_norm/{leaf}", "norm/{leaf}"),
    Rule("MAPHead_0/probe", "pool/probe", "1 1 width -> 1 width"),
    *under("MAPHead_0/", "pool/", _attention_and_mlp(attention=0, norm=0, mlp=0)),
    Rule("pre_logits/{leaf}", "pre_logits/{leaf}"),
    Rule("head/{leaf}", "head/{leaf}"),
]


def read(path: Path, grid: tuple[int, int] | None = None) -> Stored:
    """The file records no shape for its positions, so it is taken as square without `grid`."""
    file = str(path)
    found, notes = _read_arrays(path)
    arrays = rename(_unstack(found), RULES, {}, file)
    options = _architecture(arrays, file)
    patch, _, channels, width = arrays["params/embedding/kernel"].shape

    if _TABLE in arrays:
        table = required(arrays, _TABLE, 2, file)
        del arrays[_TABLE]
        # big_vision adds positions before the class token, unless the file is an old one.
        has_token = options["pool"] == "token"
        tokens = grid[0] * grid[1] if grid else math.isqrt(len(table)) ** 2
        prefix = int(has_token and ("pos_embedding" not in found or len(table) != tokens))
        if grid is None:
            grid = _square_grid(len(table) - prefix, file)
            notes.append(f"Read its positions as a square grid, {grid[0]}x{grid[1]}.")
        arrays |= split_positions(table, grid, prefix, file)
        if has_token and not prefix:
            arrays["params/positions/prefix"] = np.zeros((1, width), np.float32)
    elif grid is None:
        grid = (max(224 // patch, 1),) * 2
        notes.append("It has no positions, so 2D sinusoids at 224 px are assumed.")

    classes = (
        required(arrays, HEAD + "kernel", 2, file).shape[1] if HEAD + "kernel" in arrays else 0
    )
    preprocessing = Preprocessing((grid[0] * patch, grid[1] * patch), channels)
    description = Description(vit.name_of(options), options, classes, None, preprocessing)
    return Stored(file, description, arrays, tuple(notes))


def _read_arrays(path: Path) -> tuple[Arrays, list[str]]:
    """The arrays below whichever prefix holds the model, and a note on the others."""
    try:
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            prefix = next(
                (each for each in _PREFIXES if f"{each}embedding/kernel" in members), None
            )
            arrays = {
                name.removeprefix(prefix): _read_member(archive, member, path)
                for name, member in members.items()
                if prefix is not None and name.startswith(prefix)
            }
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError) as error:
        raise UserError(
            f"{path} is not a checkpoint: it is no whole .npz file ({error}). If it was "
            "downloaded, it may be an error page or cut short; download it again."
        ) from error
    if prefix is None:
        raise UserError(
            f"{path} is not a ViT checkpoint of Google's or big_vision's: it has no "
            f"embedding/kernel. It holds: {some(members) or 'nothing'}."
        )
    others = [name for name in members if not name.startswith(prefix)]
    return arrays, [f"Ignored what is not under {prefix}: {some(others, 3)}."] if others else []


def _read_member(archive: zipfile.ZipFile, member: str, path: Path) -> np.ndarray:
    try:
        with archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError:
        raise UserError(f"{member} in {path} is not a plain array of numbers.") from None
    # NumPy has no bfloat16, and stores it as two bytes of no type.
    return array.view(jnp.bfloat16) if array.dtype == "V2" else array


def _unstack(arrays: Arrays) -> Arrays:
    """big_vision's scanned models hold all blocks in one array."""
    plain = {name: array for name, array in arrays.items() if "/encoderblock/" not in name}
    return plain | {
        name.replace("/encoderblock/", f"/encoderblock_{n}/"): layer
        for name in arrays.keys() - plain.keys()
        for n, layer in enumerate(np.atleast_1d(arrays[name]))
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
        depth=len({name.split("/")[2] for name in arrays if name.startswith("params/encoder/")}),
        heads=shape("encoder/block_0/attention/query/kernel", 3)[1],
        mlp_dim=shape("encoder/block_0/mlp/up/kernel", 2)[1],
        pool="attention" if has("pool/probe") else "token" if has("class_token") else "average",
        positions="learned" if _TABLE in arrays else "sincos2d",
        pre_logits=shape("pre_logits/kernel", 2)[1] if has("pre_logits/kernel") else 0,
        position_resize="bilinear",
        activation="gelu_tanh",
        norm_eps=1e-6,
    )


def _square_grid(tokens: int, file: str) -> tuple[int, int]:
    side = math.isqrt(tokens)
    if not side or side * side != tokens:
        raise UserError(
            f"{file} has {tokens} patch positions, which is no square. Give its rows x columns as "
            "source_grid (--source-grid, or --config.init_grid)."
        )
    return side, side
