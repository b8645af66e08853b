"""transformers' ViViT, which is Model 1, and its TimeSformer."""

import dataclasses
from collections.abc import Collection
from typing import Any

from vit_jax.core.errors import check_choice
from vit_jax.data.video.preprocessing import Clips
from vit_jax.models.formats.converting import cannot_hold
from vit_jax.models.formats.transformers.family import (
    Config,
    Imported,
    ReadArrays,
    Written,
    usual_view,
)
from vit_jax.models.formats.transformers.images import register_reader, register_writer
from vit_jax.models.video.model import TimeSformer, ViViT, name_of
from vit_jax.models.vit import transformers as vit
from vit_jax.models.vit.npz import with_position_table
from vit_jax.weights.description import Arrays, Description
from vit_jax.weights.rules import Rule, rename, rename_back, under, with_position_grid
from vit_jax.weights.torch_layers import FROM_HEADS, POSITIONS, fused_qkv, linear, norm

_PATCHES = "embeddings.patch_embeddings.projection"
_ATTENTION = dict(divided_space_time="divided", space_only="space", joint_space_time="joint")

# Of two rules for one array, the first counts.
VIVIT = [*linear(_PATCHES, "embedding", "out c t h w -> t h w c out"), *vit.VIT]
TIMESFORMER = [
    *linear(_PATCHES, "embedding", "out c h w -> 1 h w c out"),
    Rule("embeddings.time_embeddings", "time_positions/grid", POSITIONS),
    *under(
        "encoder.layer.{n}.",
        "encoder/block_{n}/",
        [
            *fused_qkv("attention.attention.qkv", "attention"),
            *norm("temporal_layernorm", "time_attention_norm"),
            *fused_qkv("temporal_attention.attention.qkv", "time_attention"),
            *linear("temporal_attention.output.dense", "time_attention/out", FROM_HEADS),
            *linear("temporal_dense", "time_gate"),
        ],
    ),
    *vit.VIT,
]


def read_vivit(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    defaults: Config = dict(num_frames=32, tubelet_size=(2, 16, 16), hidden_act="gelu_fast")
    config = vit.DEFAULTS | {"layer_norm_eps": 1e-6} | defaults | config
    tubelet, *config["patch_size"] = config["tubelet_size"]
    options = vit.read_options(config, source) | dict(attention="joint", tubelet=tubelet)
    usual = dataclasses.replace(_clips(config), stride=2, views="4x3")
    return _read("vivit", options, usual, VIVIT, read_arrays, source)


def read_timesformer(config: Config, read_arrays: ReadArrays, source: str) -> Imported:
    defaults: Config = dict(num_frames=8, attention_type="divided_space_time", layer_norm_eps=1e-6)
    config = vit.DEFAULTS | defaults | config
    check_choice(f"attention_type of {source}", config["attention_type"], _ATTENTION)
    own = dict(attention=_ATTENTION[config["attention_type"]], position_resize="nearest")
    usual = dataclasses.replace(_clips(config), views="1x3")
    options = vit.read_options(config, source) | own
    return _read("timesformer", options, usual, TIMESFORMER, read_arrays, source)


def write_vivit(options: Config, known: Description, arrays: Arrays) -> Written:
    config = vit.write_options(options, known) | dict(
        model_type="vivit", num_frames=known.preprocessing.frames
    )
    config["tubelet_size"] = [options["tubelet"], *[config.pop("patch_size")] * 2]
    return _write(config, options, ("joint",), VIVIT, known, arrays)


def write_timesformer(options: Config, known: Description, arrays: Arrays) -> Written:
    config = vit.write_options(options, known) | dict(
        model_type="timesformer", num_frames=known.preprocessing.frames
    )
    config["attention_type"] = {v: k for k, v in _ATTENTION.items()}.get(options["attention"])
    caveat = "transformers' space-only TimeSformer classifies each frame by itself"
    written = _write(config, options, _ATTENTION.values(), TIMESFORMER, known, arrays)
    return written._replace(caveat=caveat if options["attention"] == "space" else None)


def _write(
    config: Config,
    options: Config,
    variants: Collection[str],
    rules: list[Rule],
    known: Description,
    arrays: Arrays,
) -> Written:
    allowed: dict[str, Collection[Any]] = dict(
        attention=variants, pool=["token"], positions=["learned"]
    )
    allowed |= {} if "tubelet_size" in config else dict(tubelet=[1])
    if other := [name for name, values in allowed.items() if options[name] not in values]:
        raise cannot_hold("transformers", f"model with {other[0]}={options[other[0]]!r}")
    named = rename_back(with_position_table(known, arrays), rules, "transformers")
    return Written(config, named, "ForVideoClassification", spared=("temporal_depth",))


def _clips(config: Config) -> Clips:
    clips = Clips.of(usual_view(config, imagenet=False))
    return dataclasses.replace(clips, frames=config["num_frames"])


def _read(
    family: str,
    options: Config,
    usual: Clips,
    rules: list[Rule],
    read_arrays: ReadArrays,
    source: str,
) -> Imported:
    arrays = rename(read_arrays(), rules, {"heads": options["heads"], "parts": 3}, source)
    moments = [usual.frames // options["tubelet"]] if family == "vivit" else []
    grid = (*moments, *(side // options["patch_size"] for side in usual.resolution))
    arrays = with_position_grid(arrays, grid, 1, source)
    options["pre_logits"] = len(arrays.get("params/pre_logits/bias", ()))
    return Imported(name_of(family, options), options, arrays, usual)


register_reader("vivit", "Vivit", read_vivit, only_square=True)
register_reader("timesformer", "Timesformer", read_timesformer, only_square=True)
register_writer(write_vivit, ViViT)
register_writer(write_timesformer, TimeSformer)
