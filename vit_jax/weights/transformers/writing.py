"""Writes a folder that transformers' `from_pretrained` reads: the import tables, run backwards."""

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.models import registry
from vit_jax.models.bit import BiT
from vit_jax.models.convnext import ConvNeXt
from vit_jax.models.hybrid import HybridViT
from vit_jax.models.resnet import ResNet
from vit_jax.models.swin import Swin
from vit_jax.models.video import TimeSformer, ViViT
from vit_jax.models.vit import ViT
from vit_jax.weights import past, tensors, transformers
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.outgoing import cannot_hold, check_kept, with_position_table
from vit_jax.weights.stored import HEAD, Arrays, Description
from vit_jax.weights.transformers import convnets, swin, upernet, video, vit
from vit_jax.weights.transformers.family import Config, Written, label_fields
from vit_jax.weights.transformers.preprocessing import write_preprocessing

# Subclasses before their bases.
_WRITERS = {
    HybridViT: None,
    ViViT: video.write_vivit,
    TimeSformer: video.write_timesformer,
    ViT: vit.write,
    Swin: swin.write,
    ConvNeXt: convnets.write_convnext,
    ResNet: convnets.write_resnet,
    BiT: convnets.write_bit,
}
_CLASSES = dict(
    vit="ViT",
    deit="DeiT",
    dinov2="Dinov2",
    swin="Swin",
    convnext="ConvNext",
    resnet="ResNet",
    bit="Bit",
    vivit="Vivit",
    timesformer="Timesformer",
)
_HEADS = ("classifier", "cls_classifier", "distillation_classifier")
_ONLY_SQUARE = ("dinov2", "vivit", "timesformer")


def pack(known: Description, arrays: Arrays, *, approximate: bool) -> Content:
    write = next((x for kind, x in _WRITERS.items() if registry.is_kind(known.model, kind)), None)
    if write is None or (known.segmenting and write not in upernet.BACKBONE_WRITERS):
        raise cannot_hold("transformers", known.model)
    known, arrays = with_position_table(known, arrays)
    options = computing_options(known)
    if options.get("pre_logits") and known.num_classes:
        raise cannot_hold("transformers", f"{known.model}, which has pre_logits before its head")
    if known.segmenting:
        config, named = upernet.write(options, known, arrays, write)
    else:
        config, named = _with_head(write(options, known.picture, arrays), known, arrays)
    if config.get("attention_type") == "space_only" and not approximate:
        raise UserError(
            "transformers' space-only TimeSformer classifies each frame by itself, so it would "
            "compute other logits. Take --format=native, or accept that with --approximate."
        )
    config |= label_fields(known.names)
    config |= {"problem_type": "multi_label_classification"} if known.multi_label else {}
    config |= {"problem_type": "regression"} if known.regression else {}
    check_kept(known, transformers.describe(config, named), "transformers")
    # torch counts BatchNorm's steps, and misses the count.
    counters = (
        n.replace("running_var", "num_batches_tracked") for n in named if "running_var" in n
    )
    named |= dict.fromkeys(counters, np.zeros((), np.int64))
    about = past.pack(
        known.memory,
        columns=known.columns,
        value_range=known.picture.value_range,
        data_fingerprint=known.data_fingerprint,
        kept_a_holdout=known.data_fingerprint and known.kept_a_holdout,
    )
    return {
        **about,
        tensors.FILE: tensors.pack(named, format="pt"),
        "preprocessor_config.json": json_bytes(write_preprocessing(known)),
        "config.json": json_bytes(config | past.pointer(about)),
    }


def _with_head(written: Written, known: Description, arrays: Arrays) -> Written:
    (config, named), (height, width) = written, known.picture.resolution
    kind = config["model_type"]
    if kind in _ONLY_SQUARE and height != width:
        raise cannot_hold("transformers", f"{known.model} at {height}x{width} px, but only square")
    head = "ForVideoClassification" if "num_frames" in config else "ForImageClassification"
    head += "WithTeacher" if HEAD + "distillation/kernel" in arrays else ""
    if known.num_classes:
        named = {n if n.startswith(_HEADS) else f"{kind}.{n}": x for n, x in named.items()}
    more: Config = dict(
        architectures=[_CLASSES[kind] + (head if known.num_classes else "Model")],
        image_size=height if height == width else [height, width],
        num_channels=known.picture.channels,
    )
    return Written(config | more, named)
