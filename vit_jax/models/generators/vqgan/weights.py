"""Reads a folder of diffusers' `VQModel`."""

from vit_jax.core.errors import UserError
from vit_jax.data.image.preprocessing import Preprocessing, parse_size
from vit_jax.models.formats.converting import imported
from vit_jax.models.formats.transformers.family import READERS, Config, Reader
from vit_jax.weights import tensors
from vit_jax.weights.description import Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import Rule, rename, shape_of, under
from vit_jax.weights.torch_layers import FROM_HEADS, conv, linear, norm, require_settings, to_heads

_UNIT = [
    *norm("norm{k}", "norm_{k}"),
    *conv("conv{k}", "conv_{k}"),
    *conv("conv_shortcut", "shortcut"),
]
_ATTENTION = [
    *norm("group_norm", "attention_norm"),
    *(rule for x in ("query", "key", "value") for rule in to_heads(f"to_{x[0]}", f"attention/{x}")),
    *linear("to_out.0", "attention/out", FROM_HEADS),
]


def _half(way: str) -> list[Rule]:
    places = {f"{way}_blocks.{{stage}}": "stage_{stage}", "mid_block": "middle"}
    return [
        *conv("conv_in", "first"),
        *(x for a, b in places.items() for x in under(f"{a}.resnets.{{n}}.", f"{b}_{{n}}_", _UNIT)),
        *(
            x
            for a, b in places.items()
            for x in under(f"{a}.attentions.{{n}}.", f"{b}_{{n}}_", _ATTENTION)
        ),
        *conv(f"{way}_blocks.{{stage}}.{way}samplers.0.conv", "resize_{stage}"),
        *norm("conv_norm_out", "norm"),
        *conv("conv_out", "last"),
    ]


_RULES = [
    *under("encoder.", "encoder/", _half("down")),
    *under("decoder.", "decoder/", _half("up")),
    *conv("quant_conv", "encoder/projection"),
    *conv("post_quant_conv", "decoder/projection"),
    Rule("quantize.embedding.weight", "codebook"),
]


def read(repository: Repository, config: Config) -> Stored:
    name, channels = repository.name, config.get("in_channels", 3)
    usual = dict(
        act_fn="silu", norm_type="group", mid_block_add_attention=True, out_channels=channels
    )
    require_settings(config, name, **usual)
    down = config["down_block_types"]
    up = [x.replace("DownEncoder", "UpDecoder") for x in down[::-1]]
    if {*down} - {"DownEncoderBlock2D", "AttnDownEncoderBlock2D"} or up != config["up_block_types"]:
        raise UserError(f"{name} has other blocks than VQ-GAN's, or a decoder unlike its encoder.")
    stored = tensors.read(repository.require("diffusion_pytorch_model.safetensors"))
    arrays = rename(stored, _RULES, {"heads": 1}, name)
    codes, code_width = shape_of(arrays, "codebook", name)
    options = dict(
        channels=channels, widths=config["block_out_channels"], codes=codes, code_width=code_width
    )
    options |= dict(
        stage_depth=config["layers_per_block"], groups=config.get("norm_num_groups", 32)
    )
    options |= dict(
        latent_width=config["latent_channels"],
        attention_stages=[n for n, x in enumerate(down) if "Attn" in x],
    )
    view = Preprocessing(
        parse_size(config.get("sample_size", 32), "sample_size"), channels, crop_fraction=1.0
    )
    return imported(name, "vqgan", options, arrays, view, ())


READERS.added["VQModel"] = Reader(read, "a folder of diffusers' VQModel")
