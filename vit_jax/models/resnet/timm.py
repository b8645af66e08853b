"""timm's ResNet, ResNeXt, Wide ResNet and BiT."""

from vit_jax.models.common.model import Options
from vit_jax.models.common.spec import named
from vit_jax.models.formats import timm
from vit_jax.models.formats.converting import cannot_hold
from vit_jax.models.resnet import bit
from vit_jax.models.resnet.model import MODELS, ResNet, options_of
from vit_jax.models.resnet.transformers import BIT_UNIT
from vit_jax.weights.description import Arrays, Description
from vit_jax.weights.rules import by_stage, rename, rename_back, shape_of, stage_depths, under
from vit_jax.weights.torch_layers import batch_norm, conv, linear, norm, pointwise

_BLOCKS = "encoder/stage_{stage}_block_{n}/"
_UNIT = [
    *conv("downsample.0", "shortcut"),
    *batch_norm("downsample.1", "shortcut_norm"),
    *conv("conv{k}", "conv_{k}"),
    *batch_norm("bn{k}", "norm_{k}"),
]
RESNET = [
    *conv("conv1", "embedding"),
    *batch_norm("bn1", "embedding_norm"),
    *under("layer{stage+1}.{n}.", _BLOCKS, _UNIT),
    *linear("fc", "head"),
]
BIT = [
    *conv("stem.conv", "embedding"),
    *under("stages.{stage}.blocks.{n}.", _BLOCKS, BIT_UNIT),
    *norm("norm", "norm"),
    *pointwise("head.fc", "head"),
]
_BITS = {f"resnetv2_{name.removeprefix('bit_r')}_bit": x for name, x in bit.MODELS.items()}


def read_resnet(folder: timm.Folder) -> timm.Read:
    return as_resnet(folder.arrays, folder.source, folder.arguments.get("base_width"))


def as_resnet(theirs: Arrays, source: str, base_width: int | None = None) -> timm.Read:
    arrays = rename(theirs, RESNET, {}, source)
    bottleneck = "params/encoder/stage_0_block_0/conv_3/kernel" in arrays
    widths = by_stage(arrays, f"conv_{2 + bottleneck}/kernel", source, "encoder/")
    options = options_of(64, stage_depths(arrays, source, "encoder/"), widths, bottleneck)
    if bottleneck:
        *_, each, inner = shape_of(arrays, "encoder/stage_0_block_0/conv_2/kernel", source)
        base_width = base_width or each * 256 // widths[0]
        options |= dict(cardinality=inner // each, base_width=base_width)
    return named(MODELS, options, "resnet"), options, arrays


def write_resnet(options: Options, description: Description, arrays: Arrays) -> timm.Written:
    factor = 4 if options["bottleneck"] else 1
    widths = options["widths"] or [factor * 64 << stage for stage in range(4)]
    if (options["width"], len(options["depths"])) != (64, 4) or any(x % factor for x in widths):
        raise cannot_hold("timm", "ResNet, which has not four stages after a width of 64")
    arguments = {name: options[name] for name in ("cardinality", "base_width")}
    arguments |= dict(layers=options["depths"], channels=[x // factor for x in widths])
    name = "resnet50" if options["bottleneck"] else "resnet18"
    return timm.Written(name, arguments, rename_back(arrays, RESNET, "timm"), ("widths",))


def read_bit(folder: timm.Folder) -> timm.Read:
    arrays = rename(folder.arrays, BIT, {}, folder.source)
    width = shape_of(arrays, "embedding/kernel", folder.source)[-1]
    options = dict(width=width, depths=stage_depths(arrays, folder.source, "encoder/"))
    return named(bit.MODELS, options, "bit"), options, arrays


def write_bit(options: Options, description: Description, arrays: Arrays) -> timm.Written:
    if not (name := named(_BITS, options, "")):
        raise cannot_hold("timm", "BiT, which has no published size")
    return timm.Written(name, {}, rename_back(arrays, BIT, "timm"))


timm.TIMM.added[r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d"] = timm.Architectures(
    read_resnet, [*MODELS, "wide_resnet50_2"], ("layers", "channels", "cardinality", "base_width")
)
timm.TIMM.added[r"resnetv2_\d+x\d_bit"] = timm.Architectures(read_bit, _BITS)
timm.register_writer(write_resnet, ResNet)
timm.register_writer(write_bit, bit.BiT)
