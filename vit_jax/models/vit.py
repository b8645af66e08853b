"""The Vision Transformer (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words")."""

import functools
import math
import re
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError, check_choice, check_count, check_number
from vit_jax.layers.dropout import dropout
from vit_jax.layers.embeddings import LearnedPositions, PatchEmbedding, sincos_2d
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.mlp import ACTIVATIONS
from vit_jax.layers.pooling import AttentionPool
from vit_jax.layers.resize import RESIZE_METHODS
from vit_jax.models.backbone import Backbone
from vit_jax.models.options import Factory, named

SIZES: dict[str, dict[str, Any]] = {
    "ti": dict(width=192, depth=12, heads=3, mlp_dim=768),
    "s": dict(width=384, depth=12, heads=6, mlp_dim=1536),
    "b": dict(width=768, depth=12, heads=12, mlp_dim=3072),
    "l": dict(width=1024, depth=24, heads=16, mlp_dim=4096),
    "h": dict(width=1280, depth=32, heads=16, mlp_dim=5120),
    "g": dict(width=1408, depth=40, heads=16, mlp_dim=6144),
    "bigg": dict(width=1664, depth=48, heads=16, mlp_dim=8192),  # The papers' capital G.
}
POOLS = ("token", "average", "attention", "token_and_average", "distilled")
_PUBLISHED = ("ti16", "s16", "s32", "b8", "b16", "b32", "l16", "l32", "h14", "g14", "bigg14")


class ViT(Backbone):
    """Its feature maps are the outputs of all blocks, without the class token.

    Attributes:
      pool: "token" (a class token), "average", "attention", "token_and_average" (side by side, as
        in DINOv2) or "distilled" (the mean of a head on each of DeiT's two tokens).
      distillation_token: a second token after the class token.
      positions: "learned" or "sincos2d".
      position_resize: how learned positions are taken to another grid. See `resize_grid`.
      pre_logits: the width of a Dense and tanh before the head; 0 for none, True for `width`.
      layer_scale, init_std: see `Block`.
      drop_path: the stochastic depth rate of the last block.
    """

    patch_size: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_dim: int = 3072
    pool: str = "token"
    distillation_token: bool = False
    positions: str = "learned"
    position_resize: str = "bilinear"
    pre_logits: int = 0
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    layer_scale: float = 0.0
    init_std: float = 0.0
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0
    scan: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        x = self._features(images, train)
        if self.pre_logits:
            x = jnp.tanh(nn.Dense(self.pre_logits, name="pre_logits")(x))
        return self.classify(x)

    @nn.compact
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        tokens, shape = self._tokens(images, train)
        outputs = self._encoder(shape[1:-1]).every_output(tokens, train=train)
        return [x[:, len(self._prefix) :].reshape(shape) for x in outputs]

    @property
    def patch_pixels(self) -> int:
        """Along the side of a token's patch."""
        return self.patch_size

    def embed(self, images: Array) -> Array:
        return PatchEmbedding(self.width, self.patch_size, self.dtype, name="embedding")(images)

    def _features(self, images: Array, train: bool) -> Array:
        return self._pool(self._encode(images, train))

    def _encode(self, images: Array, train: bool) -> Array:
        """The last block's output, for the tokens that `pool` reads."""
        x, shape = self._tokens(images, train)
        leading = {"token": 1, "distilled": 2}.get(self.pool)
        return self._encoder(shape[1:-1])(x, leading=leading, train=train)

    def _pool(self, x: Array) -> Array:
        x = nn.LayerNorm(self.norm_eps, dtype=jnp.float32, name="norm")(x)
        if self.pool == "attention":
            return AttentionPool(**self._shared, name="pool")(x).astype(jnp.float32)
        if self.pool == "token_and_average":
            return jnp.concatenate([x[:, 0], x[:, len(self._prefix) :].mean(1)], -1)
        return x if self.pool == "distilled" else x[:, 0] if self.pool == "token" else x.mean(1)

    def _tokens(self, images: Array, train: bool) -> tuple[Array, tuple[int, ...]]:
        """[N, prefix + h * w, D] with their positions, and the shape of the grid [N, h, w, D]."""
        grid = self.embed(images)
        batch, *size, width = grid.shape
        x = grid.reshape(batch, math.prod(size), width)
        tokens = [self.param(name, nn.initializers.zeros, (1, width)) for name in self._prefix]
        prefix = [jnp.broadcast_to(token.astype(x.dtype), (batch, 1, width)) for token in tokens]
        x = jnp.concatenate([*prefix, x], 1) + self._positions(tuple(size), len(prefix))
        return dropout(self, x.astype(self.dtype), self.dropout, train), grid.shape

    def _positions(self, size: tuple[int, ...], prefix: int) -> Any:
        if self.positions == "sincos2d":
            return sincos_2d(size, self.width, prefix)
        return LearnedPositions(self.width, prefix, self.position_resize, name="positions")(size)

    def _encoder(self, grid: tuple[int, ...]) -> Encoder:
        fields = self.drop_path, self.remat, self.scan
        return Encoder(self.depth, self._block, *fields, name="encoder")

    @property
    def _block(self) -> dict[str, Any]:
        return self._shared | dict(
            qkv_bias=self.qkv_bias,
            layer_scale=self.layer_scale,
            init_std=self.init_std,
            dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            mlp_dropout=self.dropout,
        )

    @property
    def _shared(self) -> dict[str, Any]:
        fields = ("heads", "mlp_dim", "activation", "norm_eps", "dtype")
        return {field: getattr(self, field) for field in fields}

    @property
    def _prefix(self) -> tuple[str, ...]:
        if self.pool in ("average", "attention"):
            return ()
        return ("class_token", "distillation_token")[: 1 + self.distillation_token]

    @nn.nowrap
    def check(self) -> None:
        for field in ("patch_size", "width", "depth", "heads", "mlp_dim"):
            check_count(field, getattr(self, field))
        if isinstance(self.pre_logits, bool):
            self.pre_logits *= self.width
        check_count("pre_logits", self.pre_logits, least=0)
        for field in ("dropout", "attention_dropout", "drop_path", "norm_eps"):
            check_number(field, getattr(self, field), below=1)
        for field in ("layer_scale", "init_std"):
            check_number(field, getattr(self, field))
        check_choice("pool", self.pool, POOLS)
        check_choice("positions", self.positions, ("learned", "sincos2d"))
        check_choice("position_resize", self.position_resize, RESIZE_METHODS)
        check_choice("activation", self.activation, ACTIVATIONS)
        if self.width % self.heads:
            raise UserError(f"heads ({self.heads}) must divide width ({self.width}).")
        if self.positions == "sincos2d" and self.width % 4:
            raise UserError(f"sincos2d positions need a width that 4 divides, not {self.width}.")
        if self.pool == "distilled" and not self.distillation_token:
            raise UserError('pool="distilled" needs distillation_token=True.')


def find(name: str) -> Factory | None:
    """The model for a size and any patch size, such as "vit_b16" or "vit_ti4"."""
    match = re.fullmatch(rf"vit_({'|'.join(SIZES)})([1-9]\d*)", name)
    if not match:
        return None
    return functools.partial(ViT, patch_size=int(match[2]), **SIZES[match[1]])


def name_of(options: dict[str, Any]) -> str:
    """The name of the standard size that `options` describe, or else "vit"."""
    patch = options["patch_size"]
    return named({f"vit_{s}{patch}": find(f"vit_{s}{patch}") for s in SIZES}, options, "vit")


MODELS: dict[str, Any] = {f"vit_{size}": find(f"vit_{size}") for size in _PUBLISHED}
