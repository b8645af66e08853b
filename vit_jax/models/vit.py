"""The Vision Transformer (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words")."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.errors import UserError, check_choice, check_count, check_number
from vit_jax.layers.dropout import dropout
from vit_jax.layers.embeddings import LearnedPositions, PatchEmbedding, sincos_2d
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.mlp import ACTIVATIONS
from vit_jax.layers.pooling import AttentionPool
from vit_jax.layers.resize import RESIZE_METHODS

SIZES: dict[str, dict[str, Any]] = {
    "ti": dict(width=192, depth=12, heads=3, mlp_dim=768),
    "s": dict(width=384, depth=12, heads=6, mlp_dim=1536),
    "b": dict(width=768, depth=12, heads=12, mlp_dim=3072),
    "l": dict(width=1024, depth=24, heads=16, mlp_dim=4096),
    "h": dict(width=1280, depth=32, heads=16, mlp_dim=5120),
    "g": dict(width=1408, depth=40, heads=16, mlp_dim=6144),
    "bigg": dict(width=1664, depth=48, heads=16, mlp_dim=8192),  # The papers' capital G.
}
PUBLISHED = ("ti16", "s16", "s32", "b8", "b16", "b32", "l16", "l32", "h14", "g14", "bigg14")


class ViT(nn.Module):
    """Images [N, H, W, C] -> float32 logits [N, num_classes], or features if there are no classes.

    Attributes:
      pool: "token" (a class token), "average" or "attention".
      positions: "learned" or "sincos2d".
      position_resize: how learned positions are taken to another grid: "bilinear" or "bicubic".
      pre_logits: the width of a Dense and tanh before the head; 0 for none.
      head_bias: the head's initial bias. Its kernel starts at zero.
      drop_path: the stochastic depth rate of the last block.
      dtype: the type to compute in. Weights are float32.
    """

    num_classes: int = 1000
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_dim: int = 3072
    pool: str = "token"
    positions: str = "learned"
    position_resize: str = "bilinear"
    pre_logits: int = 0
    head_bias: float = 0.0
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0
    remat: bool = False
    scan: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        grid = PatchEmbedding(self.width, self.patch_size, self.dtype, name="embedding")(images)
        batch, rows, columns, width = grid.shape
        x = grid.reshape(batch, rows * columns, width)

        prefix = 1 if self.pool == "token" else 0
        if prefix:
            token = self.param("class_token", nn.initializers.zeros, (1, width))
            x = jnp.concatenate([jnp.broadcast_to(token.astype(x.dtype), (batch, 1, width)), x], 1)
        x = (x + self._positions((rows, columns), prefix)).astype(self.dtype)
        x = dropout(self, x, self.dropout, train)

        shared: dict[str, Any] = dict(
            heads=self.heads,
            mlp_dim=self.mlp_dim,
            activation=self.activation,
            norm_eps=self.norm_eps,
            dtype=self.dtype,
        )
        block = shared | dict(
            qkv_bias=self.qkv_bias,
            dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            mlp_dropout=self.dropout,
        )
        encoder = Encoder(self.depth, block, self.drop_path, self.remat, self.scan, name="encoder")
        x = encoder(x, leading=prefix or None, train=train)
        x = nn.LayerNorm(self.norm_eps, dtype=jnp.float32, name="norm")(x)

        if self.pool == "attention":
            x = AttentionPool(**shared, name="pool")(x).astype(jnp.float32)
        else:
            x = x[:, 0] if self.pool == "token" else x.mean(1)
        if self.pre_logits:
            x = jnp.tanh(nn.Dense(self.pre_logits, name="pre_logits")(x))
        if not self.num_classes:
            return x
        zeros, bias = nn.initializers.zeros, nn.initializers.constant(self.head_bias)
        return nn.Dense(self.num_classes, kernel_init=zeros, bias_init=bias, name="head")(x)

    def _positions(self, size: tuple[int, int], prefix: int) -> Any:
        if self.positions == "sincos2d":
            return sincos_2d(size, self.width, prefix)
        return LearnedPositions(self.width, prefix, self.position_resize, name="positions")(size)

    def __post_init__(self) -> None:
        for field in ("patch_size", "width", "depth", "heads", "mlp_dim"):
            check_count(field, getattr(self, field))
        for field in ("num_classes", "pre_logits"):
            check_count(field, getattr(self, field), least=0)
        for field in ("dropout", "attention_dropout", "drop_path", "norm_eps"):
            check_number(field, getattr(self, field), below=1)
        check_number("head_bias", self.head_bias, least=-math.inf)
        check_choice("pool", self.pool, ("token", "average", "attention"))
        check_choice("positions", self.positions, ("learned", "sincos2d"))
        check_choice("position_resize", self.position_resize, RESIZE_METHODS)
        check_choice("activation", self.activation, ACTIVATIONS)
        if self.width % self.heads:
            raise UserError(f"heads ({self.heads}) must divide width ({self.width}).")
        if self.positions == "sincos2d" and self.width % 4:
            raise UserError(f"sincos2d positions need a width that 4 divides, not {self.width}.")
        super().__post_init__()


def find(name: str) -> Callable[..., ViT] | None:
    """The model for "vit", or for a size and any patch size, such as "vit_b16" or "vit_ti4"."""
    if name == "vit":
        return ViT
    match = re.fullmatch(rf"vit_({'|'.join(SIZES)})([1-9]\d*)", name)
    if not match:
        return None
    return functools.partial(ViT, patch_size=int(match[2]), **SIZES[match[1]])


def name_of(options: dict[str, Any]) -> str:
    """The name of the standard size that `options` describe, or else "vit"."""
    for size, fields in SIZES.items():
        if fields.items() <= options.items():
            return f"vit_{size}{options['patch_size']}"
    return "vit"
