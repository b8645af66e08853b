"""transformers' ConvNeXt, ResNet and BiT."""

from typing import Any

from vit_jax.core.errors import as_counts, check_choice
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models import bit, convnext, resnet
from vit_jax.models.options import named
from vit_jax.weights.outgoing import cannot_hold
from vit_jax.weights.rules import Rule, rename, rename_back, under
from vit_jax.weights.stored import Arrays
from vit_jax.weights.torch_layers import batch_norm, conv, linear, norm, require_settings
from vit_jax.weights.transformers.family import (
    Config,
    Model,
    ReadArrays,
    Written,
    patch_size,
    usual_view,
)

_UNIT = "encoder.stages.{stage}.layers.{n}."

CONVNEXT = [
    *conv("embeddings.patch_embeddings", "embedding"),
    *norm("embeddings.layernorm", "embedding_norm"),
    *norm("encoder.stages.{stage}.downsampling_layer.0", "merge_{stage}_norm"),
    *conv("encoder.stages.{stage}.downsampling_layer.1", "merge_{stage}"),
    *under(
        _UNIT,
        "stage_{stage}_block_{n}/",
        [
            *conv("dwconv", "depthwise"),
            *norm("layernorm", "mlp_norm"),
            *linear("pwconv1", "mlp/up"),
            *linear("pwconv2", "mlp/down"),
            Rule("layer_scale_parameter", "mlp_scale"),
        ],
    ),
    *norm("layernorm", "norm"),
    *linear("classifier", "head"),
]


def _conv_and_norm(source: str, conv_name: str, norm_name: str) -> list[Rule]:
    return [
        *conv(f"{source}.convolution", conv_name),
        *batch_norm(f"{source}.normalization", norm_name),
    ]


RESNET = [
    *_conv_and_norm("embedder.embedder", "embedding", "embedding_norm"),
    *under(
        _UNIT,
        "encoder/stage_{stage}_block_{n}/",
        [
            *_conv_and_norm("shortcut", "shortcut", "shortcut_norm"),
            *_conv_and_norm("layer.0", "conv_1", "norm_1"),
            *_conv_and_norm("layer.1", "conv_2", "norm_2"),
            *_conv_and_norm("layer.2", "conv_3", "norm_3"),
        ],
    ),
    *linear("classifier.1", "head"),
]
BIT = [
    *conv("embedder.convolution", "embedding"),
    *under(
        _UNIT,
        "encoder/stage_{stage}_block_{n}/",
        [
            *conv("downsample.conv", "shortcut"),
            *norm("norm{k}", "norm_{k}"),
            *conv("conv{k}", "conv_{k}"),
        ],
    ),
    *norm("norm", "norm"),
    *linear("classifier.1", "head"),
]


def read_convnext(config: Config, read_arrays: ReadArrays, source: str) -> Model:
    require_settings(config, source, hidden_act="gelu")
    options = dict(
        patch_size=patch_size({"patch_size": 4} | config, source),
        widths=as_counts("hidden_sizes", config.get("hidden_sizes") or (96, 192, 384, 768)),
        depths=as_counts("depths", config.get("depths") or (3, 3, 9, 3)),
        layer_scale=config.get("layer_scale_init_value", 1e-6),
        norm_eps=config.get("layer_norm_eps", 1e-12),
    )
    arrays = rename(read_arrays(), CONVNEXT, {}, source)
    name = named(convnext.MODELS, options, "convnext")
    return Model(name, options, arrays, usual_view(config, imagenet=True))


def read_resnet(config: Config, read_arrays: ReadArrays, source: str) -> Model:
    require_settings(
        config, source, downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    kind = config.get("layer_type", "bottleneck")
    check_choice(f"layer_type of {source}", kind, ("basic", "bottleneck"))
    options = _stages(config, source, kind == "bottleneck") | {"bottleneck": kind == "bottleneck"}
    arrays = rename(read_arrays(), RESNET, {}, source)
    name = named(resnet.MODELS, options, "resnet")
    return Model(name, options, arrays, usual_view(config, imagenet=True))


def read_bit(config: Config, read_arrays: ReadArrays, source: str) -> Model:
    require_settings(config, source, layer_type="preactivation", global_padding=None)
    require_settings(config, source, embedding_dynamic_padding=False, output_stride=32)
    options = _stages(config, source, True) | {"groups": config.get("num_groups", 32)}
    arrays = rename(read_arrays(), BIT, {}, source)
    name = named(bit.MODELS, options, "bit")
    return Model(name, options, arrays, usual_view(config, imagenet=False))


def write_convnext(options: Config, view: Preprocessing, arrays: Arrays) -> Written:
    config = dict(
        model_type="convnext",
        patch_size=options["patch_size"],
        num_stages=len(options["depths"]),
        hidden_sizes=options["widths"],
        depths=options["depths"],
        layer_scale_init_value=float(options["layer_scale"]),
        layer_norm_eps=options["norm_eps"],
    )
    return Written(config, rename_back(arrays, CONVNEXT, "transformers"))


def write_resnet(options: Config, view: Preprocessing, arrays: Arrays) -> Written:
    config = dict(
        model_type="resnet", layer_type="bottleneck" if options["bottleneck"] else "basic"
    )
    return Written(config | _stage_fields(options), rename_back(arrays, RESNET, "transformers"))


def write_bit(options: Config, view: Preprocessing, arrays: Arrays) -> Written:
    if options["width"] % 8:
        raise cannot_hold("transformers", "BiT, whose width is no multiple of 8")
    config = dict(model_type="bit", layer_type="preactivation", num_groups=options["groups"])
    return Written(config | _stage_fields(options), rename_back(arrays, BIT, "transformers"))


def _stage_fields(options: Config) -> Config:
    width, depths = options["width"], options["depths"]
    first = 4 * width if options.get("bottleneck", True) else width
    return dict(
        embedding_size=width, depths=depths, hidden_sizes=[first << n for n in range(len(depths))]
    )


def _stages(config: Config, source: str, bottleneck: bool) -> dict[str, Any]:
    """Ours have one width, from which those of the stages follow."""
    width = config.get("embedding_size", 64)
    depths = as_counts("depths", config.get("depths", resnet.DEPTHS[50]))
    options = dict(width=width, depths=depths)
    given = config.get("hidden_sizes", (256, 512, 1024, 2048))
    require_settings(
        config | {"hidden_sizes": [size * config.get("width_factor", 1) for size in given]},
        source,
        hidden_act="relu",
        hidden_sizes=_stage_fields(options | {"bottleneck": bottleneck})["hidden_sizes"],
    )
    return options
