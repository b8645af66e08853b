"""DeiT (Touvron et al., 2021, "Training data-efficient image transformers").

It is the ViT as PyTorch builds it, with or without a second token that learns from a teacher.
"""

from functools import partial
from typing import Any

from vit_jax.models.vit import SIZES, ViT


class DeiT(ViT):
    activation: str = "gelu_exact"
    position_resize: str = "bicubic"
    init_std: float = 0.02


_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "_distilled": dict(distillation_token=True, pool="distilled"),
}
MODELS = {
    f"deit_{size}16{variant}": partial(DeiT, patch_size=16, **SIZES[size], **options)
    for variant, options in _VARIANTS.items()
    for size in ("ti", "s", "b")
}
