"""transformers' DETR and Deformable DETR, on a ResNet in timm's names or in its own."""

import re
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, check_choice
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models.common.inheriting import scoped, unscoped
from vit_jax.models.common.registry import find_model
from vit_jax.models.formats.converting import cannot_hold
from vit_jax.models.formats.transformers import images
from vit_jax.models.formats.transformers.family import Config, Imported, ReadArrays, Written
from vit_jax.models.heads.detectors.detr.model import Detr
from vit_jax.models.resnet import timm as in_timm
from vit_jax.models.resnet import transformers as in_transformers
from vit_jax.models.resnet.model import ResNet
from vit_jax.weights.description import Arrays, Description
from vit_jax.weights.rules import Rule, rename, rename_back, required, under
from vit_jax.weights.torch_layers import (
    FROM_HEADS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    conv,
    linear,
    norm,
    require_settings,
    to_heads,
)

_BACKBONE = "backbone.conv_encoder.model."
_SIZES = dict(  # Our options, and their fields in transformers.
    detector_width="d_model",
    queries="num_queries",
    encoder_depth="encoder_layers",
    decoder_depth="decoder_layers",
    detector_heads="encoder_attention_heads",
    detector_mlp_dim="encoder_ffn_dim",
)
_ALIKE = "attention_heads", "ffn_dim", "n_points"  # In the encoder and in the decoder.


def _attention(theirs: str, ours: str) -> list[Rule]:
    parts = [to_heads(f"{theirs}.{x[0]}_proj", f"{ours}/{x}") for x in ("query", "key", "value")]
    return [
        *(rule for part in parts for rule in part),
        *linear(f"{theirs}.out_proj", f"{ours}/out", FROM_HEADS),
        *norm(f"{theirs}_layer_norm", f"{ours}_norm"),
        *to_heads(f"{theirs}.value_proj", f"{ours}/value"),
        *linear(f"{theirs}.output_proj", f"{ours}/out", FROM_HEADS),
        *linear(f"{theirs}.sampling_offsets", f"{ours}/offsets"),
        *linear(f"{theirs}.attention_weights", f"{ours}/weights"),
    ]


_BLOCK = [
    *_attention("self_attn", "attention"),
    *_attention("encoder_attn", "cross_attention"),
    *linear("fc1", "mlp/up"),
    *linear("fc2", "mlp/down"),
    *norm("final_layer_norm", "mlp_norm"),
]
_SHARED = [
    *under("encoder.layers.{n}.", "encoder/block_{n}/", _BLOCK),
    Rule("query_position_embeddings.weight", "query_table"),
]
DETR = [
    *_SHARED,
    *conv("input_projection", "projection"),
    *under("decoder.layers.{n}.", "decoder/block_{n}/", _BLOCK),
    *norm("decoder.layernorm", "norm"),
    *linear("class_labels_classifier", "classifier"),
    *linear("bbox_predictor.layers.{k}", "box/layer_{k}"),
]
_MASK_HEAD = [
    *to_heads("bbox_attention.q_linear", "mask_head/query"),
    *to_heads("bbox_attention.k_linear", "mask_head/key"),
    *conv("mask_head.lay{n}", "mask_head/conv_{n}"),
    *norm("mask_head.gn{n}", "mask_head/norm_{n}"),
    *conv("mask_head.adapter{n}", "mask_head/lateral_{n}"),
    *conv("mask_head.out_lay", "mask_head/out"),
]
DEFORMABLE = [
    *_SHARED,
    *conv("input_proj.{n}.0", "projection_{n}"),
    *norm("input_proj.{n}.1", "projection_{n}_norm"),
    Rule("level_embed", "level_table"),
    *under("decoder.layers.{n}.", "decoder_{n}/", _BLOCK),
    *linear("reference_points", "reference"),
    *linear("enc_output", "proposer"),
    *norm("enc_output_norm", "proposer_norm"),
    *linear("pos_trans", "query_maker"),
    *norm("pos_trans_norm", "query_maker_norm"),
    *linear("class_embed.{n}", "classifier_{n}"),
    *linear("bbox_embed.{n}.layers.{k}", "box_{n}/layer_{k}"),
]


def read_detr(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    def bare() -> Arrays:
        """With masks, the names have one more scope."""
        return {name.removeprefix("model."): x for name, x in read_arrays().items()}

    masks = _class_of(config, source, "ForObjectDetection", "ForSegmentation") == "ForSegmentation"
    found = _read("detr", [*DETR, *_MASK_HEAD], {"masks": masks}, config, bare, source)
    for part, rank in (("kernel", 2), ("bias", 1)):
        both = required(found.arrays, name := f"params/classifier/{part}", rank, source)
        found.arrays.update({name: both[..., :-1], f"params/no_object/{part}": both[..., -1:]})
    return found


def read_deformable(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    _class_of(config, source, "ForObjectDetection")
    require_settings(config, source, num_feature_levels=4)
    refine, two_stage = config.get("with_box_refine", False), config.get("two_stage", False)
    options = dict(refine=refine, two_stage=two_stage, norm_groups=32)
    options["sampling_points"] = config.get("encoder_n_points", 4)
    options |= {"queries": config.get("two_stage_num_proposals", 300)} if two_stage else {}

    def untied() -> Arrays:
        """A file may hold a shared last layer once, or under each of its names."""
        arrays = {re.sub(r"^decoder\.(?=\w+_embed)", "", k): x for k, x in read_arrays().items()}
        ends = {k: arrays.pop(k) for k in [*arrays] if re.match(r"(class|bbox)_embed\.", k)}
        for n in range(config.get("decoder_layers", 6) + two_stage if refine else 1):
            first = (
                (k.replace(".0.", f".{n}.", 1), x) for k, x in ends.items() if "_embed.0." in k
            )
            arrays |= {name: ends.get(name, x) for name, x in first}
        return arrays

    return _read("deformable_detr", DEFORMABLE, options, config, untied, source)


def write_detr(options: Config, description: Description, arrays: Arrays) -> Written:
    if find_model(description.model).body is not ResNet:
        raise cannot_hold("transformers", f"{description.model}, whose backbone is no ResNet")
    inner, backbone = in_transformers.write_resnet(
        options, description, unscoped(arrays, "backbone/")
    )[:2]
    own = {name: x for name, x in arrays.items() if name.split("/")[1] != "backbone"}
    for part in ("kernel", "bias"):
        both = own[name := f"params/classifier/{part}"], own.pop(f"params/no_object/{part}")
        own[name] = np.concatenate(both, -1)
    of_masks = {name: own.pop(name) for name in [*own] if name.startswith("params/mask_head/")}
    named = rename_back(own, DETR, "transformers") | {_BACKBONE + k: x for k, x in backbone.items()}
    named = {re.sub("^(?!class_labels|bbox_)", "model.", name): x for name, x in named.items()}
    stages, kind = [f"stage{n + 1}" for n in range(len(inner["depths"]))], "ObjectDetection"
    if options["masks"]:
        if len(stages) != 4:
            raise cannot_hold("transformers", f"{description.model} with masks on {stages}")
        named, kind = {f"detr.{name}": x for name, x in named.items()}, "Segmentation"
        named |= rename_back(of_masks, _MASK_HEAD, "transformers")
    view, config = description.preprocessing, {x: options[ours] for ours, x in _SIZES.items()}
    config |= {f"decoder_{x}": config[f"encoder_{x}"] for x in _ALIKE[:2]}
    inner |= dict(
        out_features=stages if options["masks"] else stages[-1:], num_channels=view.channels
    )
    config |= dict(model_type="detr", architectures=[f"DetrFor{kind}"])
    config |= dict(backbone_config=inner, use_timm_backbone=False, num_channels=view.channels)
    size = dict(shortest_edge=min(view.resolution), longest_edge=max(view.resolution))
    spared = "widths", "detections"
    return Written(
        config, named, spared=spared, processor="Detr", settings={"size": size}, counters=False
    )


def _class_of(config: Config, source: str, *endings: str) -> str:
    name = (config.get("architectures") or endings)[0]
    if not name.endswith(endings):
        raise UserError(f"{source} is a {name}, and only one {' or '.join(endings)} is imported.")
    return next(each for each in endings if name.endswith(each))


def _read(
    head: str, rules: list[Rule], more: Any, config: Config, read_arrays: ReadArrays, source: str
) -> Imported:
    require_settings(config, source, position_embedding_type="sine", activation_function="relu")
    require_settings(config, source, dilation=False)
    alike = {f"decoder_{x}": config[f"encoder_{x}"] for x in _ALIKE if f"encoder_{x}" in config}
    require_settings(config, source, **alike)
    own: Arrays = {}

    def read_backbone() -> Arrays:
        own.update(read_arrays())
        return {k.removeprefix(_BACKBONE): own.pop(k) for k in [*own] if k.startswith(_BACKBONE)}

    inner = config.get("backbone_config") or {"model_type": "timm_backbone"}
    check_choice(f"backbone of {source}", inner.get("model_type"), ("resnet", "timm_backbone"))
    if inner["model_type"] == "resnet":
        name, options, arrays, _ = in_transformers.read_resnet(inner, read_backbone, source)
    else:
        name, options, arrays = in_timm.as_resnet(read_backbone(), source)
    defaults = find_model(head).defaults
    options |= {ours: config.get(theirs, defaults[ours]) for ours, theirs in _SIZES.items()} | more
    arrays = scoped(arrays, "backbone/")
    arrays |= rename(own, rules, {"heads": options["detector_heads"]}, source)
    channels = config.get("num_channels", 3)
    view = Preprocessing((800, 1333), channels, IMAGENET_MEAN[:channels], IMAGENET_STD[:channels])
    return Imported(f"{head}_{name}", options, arrays, view)


images.register_reader("detr", "Detr", read_detr, "facebook/detr-resnet-50", scopes=("model",))
images.register_reader(
    "deformable_detr",
    "DeformableDetr",
    read_deformable,
    "SenseTime/deformable-detr",
    scopes=("model",),
)
images.register_writer(write_detr, Detr)
