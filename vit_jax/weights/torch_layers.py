"""Rules for PyTorch's layers, and what the readers of transformers and timm share."""

from collections.abc import Mapping
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.weights.rules import Rule

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

TOKEN = "1 1 width -> 1 width"
POSITIONS = "1 tokens width -> tokens width"
FROM_HEADS = "out (heads d) -> heads d out"


def linear(
    source: str, target: str, kernel: str = "out inputs -> inputs out", bias: str = ""
) -> list[Rule]:
    return [
        Rule(f"{source}.weight", f"{target}/kernel", kernel),
        Rule(f"{source}.bias", f"{target}/bias", bias),
    ]


def to_heads(source: str, target: str) -> list[Rule]:
    return linear(source, target, "(heads d) inputs -> inputs heads d", "(heads d) -> heads d")


def fused_qkv(source: str, attention: str) -> list[Rule]:
    """The sizes must hold `parts=3`."""
    kernel = "(parts heads d) inputs -> parts inputs heads d"
    bias = "(parts heads d) -> parts heads d"
    return linear(source, f"{attention}/(query|key|value)", kernel, bias)


def conv(source: str, target: str) -> list[Rule]:
    return linear(source, target, "out c h w -> h w c out")


def norm(source: str, target: str) -> list[Rule]:
    return [Rule(f"{source}.weight", f"{target}/scale"), Rule(f"{source}.bias", f"{target}/bias")]


def batch_norm(source: str, target: str) -> list[Rule]:
    statistics = (
        Rule(f"{source}.running_{each}", f"{target}/{each}", collection="batch_stats")
        for each in ("mean", "var")
    )
    return [*norm(source, target), *statistics]


def require_settings(config: Mapping[str, Any], source: str, **supported: Any) -> None:
    """Refuses a setting that changes what a model computes, but has no counterpart here."""
    for field, value in supported.items():
        if config.get(field, value) != value:
            raise UserError(
                f"{source} has {field}={config[field]!r}, and only {value!r} can be imported."
            )
