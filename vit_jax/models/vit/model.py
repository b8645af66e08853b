"""The Vision Transformer (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words")."""

import functools
import math
import re
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Rate, Whole, checked, one_of
from vit_jax.layers.block import Block
from vit_jax.layers.dropout import dropout
from vit_jax.layers.embeddings import LearnedPositions, PatchEmbedding, sincos_2d
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.mlp import Activation
from vit_jax.layers.pooling import AttentionPool
from vit_jax.layers.resize import RESIZE_METHODS
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.model import Options, check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.models.common.spec import Factory, ModelSpec, named
from vit_jax.weights.adapt import Adaptation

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
_PUBLISHED = dict(ti=[16], s=[16, 32], b=[8, 16, 32], l=[16, 32], h=[14], g=[14], bigg=[14])
_OF_ATTENTION = ("heads", "mlp_dim", "activation", "norm_eps", "dtype")  # In blocks and in pooling.


class ViT(Backbone):
    """Its feature maps are the outputs of all blocks, without the class token.

    Attributes:
      block: the class of its blocks. A subclass may name its own.
      pool: "token" (a class token), "average", "attention", "token_and_average" (side by side, as
        in DINOv2) or "distilled" (the mean of a head on each of DeiT's two tokens).
      distillation_token: a second token after the class token.
      positions: "learned" or "sincos2d".
      position_resize: how learned positions are taken to another grid. See `resize_grid`.
      pre_logits: the width of a Dense and tanh before the head; 0 for none, True for `width`.
      layer_scale, init_std: see `Block`.
      drop_path: the stochastic depth rate of the last block.
    """

    block: ClassVar[type[Block]] = Block
    isotropic = True
    # New classes drop the pre_logits layer too, as in Google's fine-tuning.
    new_head_options: ClassVar[Options] = {"pre_logits": 0}

    patch_size: Count = 16
    width: Count = 768
    depth: Count = 12
    heads: Count = 12
    mlp_dim: Count = 3072
    pool: Annotated[str, one_of(POOLS)] = "token"
    distillation_token: bool = False
    positions: Annotated[str, one_of(("learned", "sincos2d"))] = "learned"
    position_resize: Annotated[str, one_of(RESIZE_METHODS)] = "bilinear"
    pre_logits: int = 0
    activation: Activation = "gelu_tanh"
    norm_eps: Rate = 1e-6
    qkv_bias: bool = True
    layer_scale: Amount = 0.0
    init_std: Amount = 0.0
    dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    drop_path: Rate = 0.0
    scan: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        patches = self.embed(images)  # [N, h, w, D]
        tokens = self.as_sequence(patches, train)  # [N, 1 + h * w, D]
        encoder = self.new_encoder(patches.shape[1:-1])
        tokens = encoder(tokens, leading=self.tokens_read, train=train)
        features = self.norm_and_pool(tokens)  # [N, D]
        return self.classify(features)

    @nn.compact
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        patches = self.embed(images)
        tokens = self.as_sequence(patches, train)
        outputs = self.new_encoder(patches.shape[1:-1]).every_output(tokens, train=train)
        return [x[:, len(self.class_tokens) :].reshape(patches.shape) for x in outputs]

    def embed(self, images: Array) -> Array:
        return PatchEmbedding(self.width, self.patch_size, self.dtype, name="embedding")(images)

    def as_sequence(self, patches: Array, train: bool) -> Array:
        """Puts the class tokens before the patches, and adds the positions."""
        batch, *grid, width = patches.shape
        x = patches.reshape(batch, math.prod(grid), width)
        tokens = [self.param(name, nn.initializers.zeros, (1, width)) for name in self.class_tokens]
        prefix = [jnp.broadcast_to(token.astype(x.dtype), (batch, 1, width)) for token in tokens]
        x = jnp.concatenate([*prefix, x], 1) + self.position_table(tuple(grid), len(prefix))
        return dropout(self, x.astype(self.dtype), self.dropout, train)

    def position_table(self, grid: tuple[int, ...], prefix: int) -> Any:
        if self.positions == "sincos2d":
            return sincos_2d(grid, self.width, prefix)
        return LearnedPositions(self.width, prefix, self.position_resize, name="positions")(grid)

    def new_encoder(self, grid: tuple[int, ...]) -> Encoder:
        fields = self.drop_path, self.remat, self.scan, self.block
        return Encoder(self.depth, self.block_fields(grid), *fields, name="encoder")

    def block_fields(self, grid: tuple[int, ...]) -> dict[str, Any]:
        """What each block is built with. A subclass adds the fields of its own block here."""
        rates = ("dropout", "attention_dropout")
        names = (*_OF_ATTENTION, "qkv_bias", "layer_scale", "init_std", *rates)
        return {name: getattr(self, name) for name in names} | {"mlp_dropout": self.dropout}

    def norm_and_pool(self, tokens: Array) -> Array:
        x = nn.LayerNorm(self.norm_eps, dtype=jnp.float32, name="norm")(tokens)
        if self.pool == "attention":
            fields = {name: getattr(self, name) for name in _OF_ATTENTION}
            return AttentionPool(**fields, name="pool")(x).astype(jnp.float32)
        if self.pool == "token_and_average":
            return jnp.concatenate([x[:, 0], x[:, len(self.class_tokens) :].mean(1)], -1)
        return x if self.pool == "distilled" else x[:, 0] if self.pool == "token" else x.mean(1)

    def classify(self, features: Array) -> Array:
        if self.pre_logits:
            features = jnp.tanh(nn.Dense(self.pre_logits, name="pre_logits")(features))
        return super().classify(features)

    @property
    def class_tokens(self) -> tuple[str, ...]:
        if self.pool in ("average", "attention"):
            return ()
        return ("class_token", "distillation_token")[: 1 + self.distillation_token]

    @property
    def tokens_read(self) -> int | None:
        """How many of the first tokens `pool` reads, if not all. The last block skips the rest."""
        return {"token": 1, "distilled": 2}.get(self.pool)

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.patch_size,) * self.depth

    def adapt(self, fit: Adaptation) -> None:
        if fit.changed("pool"):
            fit.allow("*_token", "positions/prefix", "pool", "head/distillation")
            fit.keep_head &= "token_and_average" not in (self.pool, fit.before.get("pool"))
        if fit.changed("positions"):
            fit.allow("positions")
        if fit.changed("pre_logits"):
            fit.reset("pre_logits")
            fit.keep_head = False

    @nn.nowrap
    def check(self) -> None:
        if isinstance(self.pre_logits, bool):
            self.pre_logits *= self.width
        checked("pre_logits", self.pre_logits, Whole)
        check_heads(self.heads, self.width)
        if self.positions == "sincos2d" and self.width % 4:
            raise UserError(f"sincos2d positions need a width that 4 divides, not {self.width}.")
        if self.pool == "distilled" and not self.distillation_token:
            raise UserError('pool="distilled" needs distillation_token=True.')


def sized(size: str, patch: int) -> Factory:
    return functools.partial(ViT, patch_size=patch, **SIZES[size])


def parse(name: str) -> ModelSpec | None:
    """Any size and patch: "vit_ti4" or "ViT-B/16". Only a capital tells ViT-G from ViT-g."""
    match = re.fullmatch(rf"vit[-_]?({'|'.join(SIZES)})[-/_]?([1-9]\d*)", name, re.IGNORECASE)
    if not match:
        return None
    size = "bigg" if match[1] == "G" else match[1].lower()
    return ModelSpec(f"vit_{size}{match[2]}", sized(size, int(match[2])))


def name_of(options: dict[str, Any]) -> str:
    """The name of the standard size that `options` describe, or else "vit"."""
    patch = options["patch_size"]
    return named({f"vit_{size}{patch}": sized(size, patch) for size in SIZES}, options, "vit")


MODELS = {f"vit_{s}{p}": sized(s, p) for s, patches in _PUBLISHED.items() for p in patches}
register_family("vit", MODELS, ViT, parse)
