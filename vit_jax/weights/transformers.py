"""Reads a ViT that transformers' `save_pretrained` wrote. Neither it nor torch is imported."""

from typing import Any

from vit_jax.data.preprocessing import Preprocessing, parse_size
from vit_jax.errors import UserError, check_choice
from vit_jax.files import read_json
from vit_jax.models import vit
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import Rule, rename, required, split_positions, under
from vit_jax.weights.stored import HEAD, Description, Stored

_TABLE = "params/positions/table"
_IGNORED = "embeddings.mask_token"

_ACTIVATIONS = {
    "gelu": "gelu_exact",
    "relu": "relu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
# What transformers takes for a field that config.json leaves out.
_DEFAULTS = dict(
    hidden_size=768,
    num_hidden_layers=12,
    num_attention_heads=12,
    intermediate_size=3072,
    hidden_act="gelu",
    layer_norm_eps=1e-12,
    image_size=224,
    patch_size=16,
    num_channels=3,
    qkv_bias=True,
)


def _linear(
    source: str, target: str, kernel: str = "out inputs -> inputs out", bias: str = ""
) -> list[Rule]:
    return [
        Rule(f"{source}.weight", f"{target}/kernel", kernel),
        Rule(f"{source}.bias", f"{target}/bias", bias),
    ]


def _norm(source: str, target: str) -> list[Rule]:
    return [Rule(f"{source}.weight", f"{target}/scale"), Rule(f"{source}.bias", f"{target}/bias")]


RULES = [
    *_linear("embeddings.patch_embeddings.projection", "embedding", "out c h w -> h w c out"),
    Rule("embeddings.cls_token", "class_token", "1 1 width -> 1 width"),
    Rule("embeddings.position_embeddings", "positions/table", "1 tokens width -> tokens width"),
    *under(
        "encoder.layer.{n}.",
        "encoder/block_{n}/",
        [
            *_norm("layernorm_before", "attention_norm"),
            *_linear(
                "attention.attention.{part}",
                "attention/{part}",
                kernel="(heads d) inputs -> inputs heads d",
                bias="(heads d) -> heads d",
            ),
            *_linear("attention.output.dense", "attention/out", "out (heads d) -> heads d out"),
            *_norm("layernorm_after", "mlp_norm"),
            *_linear("intermediate.dense", "mlp/up"),
            *_linear("output.dense", "mlp/down"),
        ],
    ),
    *_norm("layernorm", "norm"),
    *_linear("pooler.dense", "pre_logits"),
    *_linear("classifier", "head"),
]


def read(repository: Repository) -> Stored:
    source, config = repository.name, _read_config(repository)
    found = {name.removeprefix("vit."): x for name, x in repository.read_safetensors().items()}
    notes = [] if found.pop(_IGNORED, None) is None else [f"Ignored {_IGNORED}."]
    arrays = rename(found, RULES, {"heads": config["num_attention_heads"]}, source)

    resolution, patch = parse_size(config["image_size"], "image_size"), config["patch_size"]
    grid = (resolution[0] // patch, resolution[1] // patch)
    arrays |= split_positions(required(arrays, _TABLE, 2, source), grid, 1, source)
    del arrays[_TABLE]

    def outputs(layer: str) -> int:
        return len(arrays.get(f"{layer}bias", ()))

    options = dict(
        patch_size=patch,
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp_dim=config["intermediate_size"],
        pre_logits=outputs("params/pre_logits/"),
        position_resize="bicubic",
        activation=_ACTIVATIONS[config["hidden_act"]],
        norm_eps=config["layer_norm_eps"],
        qkv_bias=config["qkv_bias"],
    )
    classes = outputs(HEAD)
    preprocessing = _read_preprocessing(repository, resolution, config["num_channels"], notes)
    labels = _labels(config, classes)
    description = Description(vit.name_of(options), options, classes, labels, preprocessing)
    return Stored(source, description, arrays, tuple(notes))


def _read_config(repository: Repository) -> dict[str, Any]:
    source, config = repository.name, _DEFAULTS | read_json(repository.require("config.json"))
    if config.get("model_type") != "vit":
        raise UserError(
            f"{source} has model_type {config.get('model_type')!r} in its config.json, and only "
            "transformers' 'vit' can be imported."
        )
    check_choice(f"hidden_act of {source}", config["hidden_act"], _ACTIVATIONS)
    check_choice(f"pooler_act of {source}", config.get("pooler_act", "tanh"), ("tanh",))
    rows, columns = parse_size(config["patch_size"], "patch_size")
    if rows != columns:
        raise UserError(f"{source} has {rows}x{columns} patches, and only square ones work.")
    return config | {"patch_size": rows}


def _labels(config: dict[str, Any], classes: int) -> tuple[str, ...] | None:
    names = config.get("id2label") or {}
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(classes))
    return None if labels == tuple(f"LABEL_{index}" for index in range(classes)) else labels


def _read_preprocessing(
    repository: Repository, resolution: tuple[int, int], channels: int, notes: list[str]
) -> Preprocessing:
    file = repository.find("preprocessor_config.json")
    if file is None:
        notes.append("It has no preprocessor_config.json, so pixels in [-1, 1] are assumed.")
        return Preprocessing(resolution, channels)
    settings = read_json(file)
    mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    if not settings.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # Ours always divides by 255, so any other scale moves into the mean and the deviation.
    scale = 255 * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    crop_fraction = 0.0
    if settings.get("do_center_crop"):
        crop_fraction = min(
            _shortest(settings.get("crop_size")) / _shortest(settings.get("size")), 1
        )
        notes.append(
            f"Images are cropped centrally to {crop_fraction:.3f}, keeping their aspect ratio."
        )
    return Preprocessing(
        resolution,
        channels,
        mean=_per_channel(mean, channels, scale),
        std=_per_channel(std, channels, scale),
        interpolation="bicubic" if settings.get("resample") == 3 else "bilinear",
        crop_fraction=crop_fraction,
    )


def _shortest(size: int | dict[str, int] | None) -> int:
    return min(filter(None, size.values())) if isinstance(size, dict) else size or 224


def _per_channel(values: float | list[float], channels: int, scale: float) -> tuple[float, ...]:
    listed = values if isinstance(values, list) else [values]
    return tuple(value / scale for value in listed[:channels])
