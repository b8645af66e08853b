"""DeiT (Touvron et al., 2021, "Training data-efficient image transformers").

It is the ViT as PyTorch builds it, with or without a second token that learns from a teacher.
"""

from functools import partial
from typing import Annotated, Any

from vit_jax.core.fields import Amount, one_of
from vit_jax.layers.mlp import Activation
from vit_jax.layers.resize import RESIZE_METHODS
from vit_jax.models.common.registry import find_spelling, register_family
from vit_jax.models.vit.model import SIZES, ViT


class DeiT(ViT):
    activation: Activation = "gelu_exact"
    position_resize: Annotated[str, one_of(RESIZE_METHODS)] = "bicubic"
    init_std: Amount = 0.02


_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "_distilled": dict(distillation_token=True, pool="distilled"),
}
MODELS = {
    f"deit_{size}16{variant}": partial(DeiT, patch_size=16, **SIZES[size], **options)
    for variant, options in _VARIANTS.items()
    for size in ("ti", "s", "b")
}
# The paper leaves out its only patch size: "DeiT-B".
register_family("deit", MODELS, DeiT, partial(find_spelling, models=MODELS, without="16"))
