"""Reads a ViT, a DeiT or a ResNet from timm's folders. Neither it nor torch is imported."""

import re
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.data.image.preprocessing import Preprocessing, parse_size
from vit_jax.models import deit, resnet, vit
from vit_jax.models.options import named
from vit_jax.weights.hub import Repository
from vit_jax.weights.importing import count_classes, imported
from vit_jax.weights.rules import Rule, ignore, rename, under, with_position_grid
from vit_jax.weights.stored import Arrays, Stored
from vit_jax.weights.torch_layers import (
    FROM_HEADS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    POSITIONS,
    TOKEN,
    batch_norm,
    conv,
    fused_qkv,
    linear,
    norm,
    require_settings,
)

VIT = [
    *conv("patch_embed.proj", "embedding"),
    Rule("cls_token", "class_token", TOKEN),
    Rule("dist_token", "distillation_token", TOKEN),
    Rule("pos_embed", "positions/table", POSITIONS),
    *under(
        "blocks.{n}.",
        "encoder/block_{n}/",
        [
            *norm("norm1", "attention_norm"),
            *fused_qkv("attn.qkv", "attention"),
            *linear("attn.proj", "attention/out", FROM_HEADS),
            *norm("norm2", "mlp_norm"),
            *linear("mlp.fc1", "mlp/up"),
            *linear("mlp.fc2", "mlp/down"),
        ],
    ),
    *norm("norm", "norm"),
    *linear("head", "head"),
    *linear("head_dist", "head/distillation"),
]
RESNET = [
    *conv("conv1", "embedding"),
    *batch_norm("bn1", "embedding_norm"),
    *under(
        "layer{stage+1}.{n}.",
        "encoder/stage_{stage}_block_{n}/",
        [
            *conv("downsample.0", "shortcut"),
            *batch_norm("downsample.1", "shortcut_norm"),
            *conv("conv{k}", "conv_{k}"),
            *batch_norm("bn{k}", "norm_{k}"),
        ],
    ),
    *linear("fc", "head"),
]

_SIZES = dict(tiny="ti", small="s", base="b", large="l", huge="h", giant="g", gigantic="bigg")
# Any suffix names a variant that may have the same arrays and compute something else.
_VIT_NAME = re.compile(rf"(vit|deit)_({'|'.join(_SIZES)})(_distilled)?_patch([1-9]\d*)_\d+")
# Those of `model_args` that have a counterpart here, and the others that do no harm.
_VIT_ARGUMENTS = dict(patch_size="patch_size", embed_dim="width", depth="depth", num_heads="heads")
_HARMLESS_ARGUMENTS = (
    *("num_classes", "in_chans", "img_size", "global_pool"),
    *("dynamic_img_size", "strict_img_size", "drop_rate", "drop_path_rate"),
)


def read(repository: Repository, config: dict[str, Any]) -> Stored:
    source, architecture, notes = repository.name, str(config["architecture"]), list[str]()
    match, arguments = _VIT_NAME.fullmatch(architecture), config.get("model_args") or {}
    if not match and architecture not in resnet.MODELS:
        raise UserError(
            f"{source} is timm's {architecture!r}, for which there is no import table. There are "
            "tables for vit_SIZE_patchP_R, deit_SIZE_patchP_R, deit_SIZE_distilled_patchP_R and "
            f"{', '.join(resnet.MODELS)}."
        )
    if others := arguments.keys() - {*_HARMLESS_ARGUMENTS, *(_VIT_ARGUMENTS if match else ())}:
        raise UserError(f"{source} has the model_args {sorted(others)}, which cannot be imported.")
    # The oldest files have no `pretrained_cfg`, and its fields at the top.
    preprocessing = _preprocessing(config.get("pretrained_cfg", config), arguments, source)

    pool = "token" if match else "avg"
    for settings in (config, arguments):
        require_settings({k: v for k, v in settings.items() if v}, source, global_pool=pool)
    found = ignore(repository.read_safetensors(), ("num_batches_tracked",), notes)
    if match:
        name, options, arrays = _read_vit(match, arguments, found, preprocessing, source)
    else:
        name, options = architecture, dict(resnet.MODELS[architecture].keywords)
        arrays = rename(found, RESNET, {}, source)
    labels = _labels(
        config.get("label_names") or config.get("labels"), count_classes(arrays, source)
    )
    return imported(source, name, options, arrays, preprocessing, notes, labels)


def _read_vit(
    name: re.Match[str], arguments: dict[str, Any], found: Arrays, view: Preprocessing, source: str
) -> tuple[str, dict[str, Any], Arrays]:
    family, size, distilled, patch = name.groups()
    options = dict(vit.SIZES[_SIZES[size]], patch_size=int(patch))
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
    ours = named(deit.MODELS, options, "deit") if family == "deit" else vit.name_of(options)
    return ours, options, arrays


def _preprocessing(
    settings: dict[str, Any], arguments: dict[str, Any], source: str
) -> Preprocessing:
    """That of the training size, which is also timm's default."""
    channels, *size = settings.get("input_size", (3, 224, 224))
    channels = arguments.get("in_chans", channels)
    require_settings(settings, source, crop_mode="center")
    return Preprocessing(
        parse_size(arguments.get("img_size", size), f"The input size of {source}"),
        channels,
        tuple(settings.get("mean", IMAGENET_MEAN))[:channels],
        tuple(settings.get("std", IMAGENET_STD))[:channels],
        settings.get("interpolation", "bicubic"),
        min(settings.get("crop_pct", 0.875), 1),
    )


def _labels(names: Any, classes: int) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(classes)]
    return tuple(map(str, names)) if names and len(names) == classes else None
