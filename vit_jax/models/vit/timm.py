"""timm's ViT and DeiT."""

import re
from typing import Any

from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models.common.spec import named
from vit_jax.models.formats.timm import TIMM, Architectures
from vit_jax.models.vit import deit
from vit_jax.models.vit.model import SIZES, name_of
from vit_jax.weights.description import Arrays
from vit_jax.weights.rules import Rule, rename, under, with_position_grid
from vit_jax.weights.torch_layers import FROM_HEADS, POSITIONS, TOKEN, conv, fused_qkv, linear, norm

_BLOCK = [
    *norm("norm1", "attention_norm"),
    *fused_qkv("attn.qkv", "attention"),
    *linear("attn.proj", "attention/out", FROM_HEADS),
    *norm("norm2", "mlp_norm"),
    *linear("mlp.fc1", "mlp/up"),
    *linear("mlp.fc2", "mlp/down"),
]
VIT = [
    *conv("patch_embed.proj", "embedding"),
    Rule("cls_token", "class_token", TOKEN),
    Rule("dist_token", "distillation_token", TOKEN),
    Rule("pos_embed", "positions/table", POSITIONS),
    *under("blocks.{n}.", "encoder/block_{n}/", _BLOCK),
    *norm("norm", "norm"),
    *linear("head", "head"),
    *linear("head_dist", "head/distillation"),
]
_SIZES = dict(tiny="ti", small="s", base="b", large="l", huge="h", giant="g", gigantic="bigg")
# Any suffix names a variant that may have the same arrays and compute something else.
_NAME = rf"(vit|deit)_({'|'.join(_SIZES)})(_distilled)?_patch([1-9]\d*)_\d+"
# Those of `model_args` that have a counterpart here.
_VIT_ARGUMENTS = dict(patch_size="patch_size", embed_dim="width", depth="depth", num_heads="heads")


def read(
    name: re.Match[str], arguments: dict[str, Any], found: Arrays, view: Preprocessing, source: str
) -> tuple[str, dict[str, Any], Arrays]:
    family, size, distilled, patch = name.groups()
    options = dict(SIZES[_SIZES[size]], patch_size=int(patch))
    ratio = options["mlp_dim"] / options["width"]
    options |= {ours: arguments[its] for its, ours in _VIT_ARGUMENTS.items() if its in arguments}
    options |= dict(
        mlp_dim=round(ratio * options["width"]),
        activation="gelu_exact",
        position_resize="bicubic",
        distillation_token=bool(distilled),
        pool="distilled" if distilled else "token",
    )
    arrays = rename(found, VIT, dict(parts=3, heads=options["heads"]), source)
    rows, columns = (side // options["patch_size"] for side in view.resolution)
    arrays = with_position_grid(arrays, (rows, columns), 2 if distilled else 1, source)
    ours = named(deit.MODELS, options, "deit") if family == "deit" else name_of(options)
    return ours, options, arrays


_SHOWN = "vit_SIZE_patchP_R, deit_SIZE_patchP_R, deit_SIZE_distilled_patchP_R"
TIMM.added[_SHOWN] = Architectures(_NAME, read, "token", _VIT_ARGUMENTS)
