"""transformers' ResNet and BiT, and timm's ResNet."""

import re
from typing import Any

from vit_jax.core.errors import check_choice
from vit_jax.core.fields import Counts, checked
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models.common.spec import named
from vit_jax.models.formats.converting import cannot_hold
from vit_jax.models.formats.timm import TIMM, Architectures
from vit_jax.models.formats.transformers import family, images
from vit_jax.models.formats.transformers.family import Config, Imported, ReadArrays, Written
from vit_jax.models.resnet import bit
from vit_jax.models.resnet.model import DEPTHS, MODELS, ResNet
from vit_jax.weights.description import Arrays, Description
from vit_jax.weights.rules import Rule, rename, rename_back, under
from vit_jax.weights.torch_layers import batch_norm, conv, linear, norm, require_settings

_UNIT = "encoder.stages.{stage}.layers.{n}."


def _conv_and_norm(source: str, conv_name: str, norm_name: str) -> list[Rule]:
    return [
        *conv(f"{source}.convolution", conv_name),
        *batch_norm(f"{source}.normalization", norm_name),
    ]


_RESNET_UNIT = [
    *_conv_and_norm("shortcut", "shortcut", "shortcut_norm"),
    *_conv_and_norm("layer.0", "conv_1", "norm_1"),
    *_conv_and_norm("layer.1", "conv_2", "norm_2"),
    *_conv_and_norm("layer.2", "conv_3", "norm_3"),
]
RESNET = [
    *_conv_and_norm("embedder.embedder", "embedding", "embedding_norm"),
    *under(_UNIT, "encoder/stage_{stage}_block_{n}/", _RESNET_UNIT),
    *linear("classifier.1", "head"),
]
_BIT_UNIT = [
    *conv("downsample.conv", "shortcut"),
    *norm("norm{k}", "norm_{k}"),
    *conv("conv{k}", "conv_{k}"),
]
BIT = [
    *conv("embedder.convolution", "embedding"),
    *under(_UNIT, "encoder/stage_{stage}_block_{n}/", _BIT_UNIT),
    *norm("norm", "norm"),
    *linear("classifier.1", "head"),
]
_TIMM_UNIT = [
    *conv("downsample.0", "shortcut"),
    *batch_norm("downsample.1", "shortcut_norm"),
    *conv("conv{k}", "conv_{k}"),
    *batch_norm("bn{k}", "norm_{k}"),
]
TIMM_RESNET = [
    *conv("conv1", "embedding"),
    *batch_norm("bn1", "embedding_norm"),
    *under("layer{stage+1}.{n}.", "encoder/stage_{stage}_block_{n}/", _TIMM_UNIT),
    *linear("fc", "head"),
]


def read_timm(
    name: re.Match[str], arguments: Config, found: Arrays, view: Preprocessing, source: str
) -> tuple[str, dict[str, Any], Arrays]:
    return name[0], dict(MODELS[name[0]].keywords), rename(found, TIMM_RESNET, {}, source)


def read_resnet(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    require_settings(config, source, downsample_in_first_stage=False)
    require_settings(config, source, downsample_in_bottleneck=False)
    kind = config.get("layer_type", "bottleneck")
    check_choice(f"layer_type of {source}", kind, ("basic", "bottleneck"))
    options = _stages(config, source, kind == "bottleneck") | {"bottleneck": kind == "bottleneck"}
    arrays = rename(read_arrays(), RESNET, {}, source)
    name = named(MODELS, options, "resnet")
    return Imported(name, options, arrays, family.usual_view(config, imagenet=True))


def read_bit(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    require_settings(config, source, layer_type="preactivation", global_padding=None)
    require_settings(config, source, embedding_dynamic_padding=False, output_stride=32)
    options = _stages(config, source, True) | {"groups": config.get("num_groups", 32)}
    arrays = rename(read_arrays(), BIT, {}, source)
    name = named(bit.MODELS, options, "bit")
    return Imported(name, options, arrays, family.usual_view(config, imagenet=False))


def write_resnet(options: Config, description: Description, arrays: Arrays) -> Written:
    layer_type = "bottleneck" if options["bottleneck"] else "basic"
    config = dict(model_type="resnet", layer_type=layer_type)
    return Written(config | _stage_fields(options), rename_back(arrays, RESNET, "transformers"))


def write_bit(options: Config, description: Description, arrays: Arrays) -> Written:
    if options["width"] % 8:
        raise cannot_hold("transformers", "BiT, whose width is no multiple of 8")
    config = dict(model_type="bit", layer_type="preactivation", num_groups=options["groups"])
    return Written(config | _stage_fields(options), rename_back(arrays, BIT, "transformers"))


def _stage_fields(options: Config) -> Config:
    width, depths = options["width"], options["depths"]
    first = 4 * width if options.get("bottleneck", True) else width
    widths = [first << n for n in range(len(depths))]
    return dict(embedding_size=width, depths=depths, hidden_sizes=widths)


def _stages(config: Config, source: str, bottleneck: bool) -> dict[str, Any]:
    """Refuses stages whose widths do not follow from the first width, as ours do."""
    width = config.get("embedding_size", 64)
    depths = checked("depths", config.get("depths", DEPTHS[50]), Counts)
    options = dict(width=width, depths=depths)
    given = config.get("hidden_sizes", (256, 512, 1024, 2048))
    config = config | {"hidden_sizes": [size * config.get("width_factor", 1) for size in given]}
    expected = _stage_fields(options | {"bottleneck": bottleneck})["hidden_sizes"]
    require_settings(config, source, hidden_act="relu", hidden_sizes=expected)
    return options


images.register_reader("resnet", "ResNet", read_resnet)
images.register_reader("bit", "Bit", read_bit)
images.register_writer(write_resnet, ResNet)
images.register_writer(write_bit, bit.BiT)
TIMM.added[", ".join(MODELS)] = Architectures("|".join(MODELS), read_timm, "avg")
