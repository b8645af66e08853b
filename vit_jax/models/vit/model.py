"""The Vision Transformer (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words")."""

import functools
import math
import re
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Rate, Several, Whole, checked, one_of
from vit_jax.layers.block import Block
from vit_jax.layers.dropout import dropout
from vit_jax.layers.embeddings import LearnedPositions, PatchEmbedding, prepend, sincos_2d
from vit_jax.layers.encoder import Encoder, pruned
from vit_jax.layers.linear import kernel_init
from vit_jax.layers.mlp import Activation
from vit_jax.layers.pooling import AttentionPool
from vit_jax.layers.resize import RESIZE_METHODS
from vit_jax.layers.rotary import ROTATIONS, Rotation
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
_OF_BLOCKS = (
    *("qkv_bias", "key_bias", "qk_norm", "attention_inner_norm", "gated_mlp", "mlp_inner_norm"),
    *("layer_scale", "init_std", "dropout", "attention_dropout", "int8"),
)


class ViT(Backbone):
    """Its feature maps are the outputs of all blocks, without the class token.

    Attributes:
      block: the class of its blocks. A subclass may name its own.
      pool: "token" (a class token), "average", "attention", "token_and_average" (side by side, as
        in DINOv2) or "distilled" (the mean of a head on each of DeiT's two tokens).
      keep_class_token: have one although the pooling reads only the patches.
      norm_after_pool: the last norm follows the average, as in MAE's fine-tuning and in EVA-02.
      distillation_token: a second token after the class token.
      registers: so many more tokens, which have no position and which nothing reads.
      positions: "learned", "sincos2d" or "none".
      rope: rotary positions as well, those of "eva02" or of "dinov3"; or "none".
      pre_norm: a norm before the blocks, in place of the patch embedding's bias, as in CLIP.
      position_resize: how learned positions are taken to another grid. See `resize_grid`.
      pre_logits: the width of a Dense and tanh before the head; 0 for none, True for `width`.
      projection: the width of a Dense without a bias there, into CLIP's space; 0 for none.
      key_bias, qk_norm, attention_inner_norm, gated_mlp, mlp_inner_norm, layer_scale, init_std:
        see `Block`.
      drop_path: the stochastic depth rate of the last block.
      int8: the blocks multiply 8-bit integers.
      kept_heads: the heads that each attention has left, once `compress` has removed some.
    """

    block: ClassVar[type[Block]] = Block
    isotropic = True
    # New classes drop the pre_logits layer too, as in Google's fine-tuning.
    new_head_options: ClassVar[Options] = {"pre_logits": 0, "projection": 0}
    top: ClassVar[tuple[str, ...]] = (*Backbone.top, "projection")

    patch_size: Count = 16
    width: Count = 768
    depth: Count = 12
    heads: Count = 12
    mlp_dim: Count = 3072
    pool: Annotated[str, one_of(POOLS)] = "token"
    distillation_token: bool = False
    positions: Annotated[str, one_of(("learned", "sincos2d", "none"))] = "learned"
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
    keep_class_token: bool = False
    norm_after_pool: bool = False
    kept_heads: Several[Count] = ()
    registers: Whole = 0
    rope: Annotated[str, one_of(("none", *ROTATIONS))] = "none"
    pre_norm: bool = False
    projection: Whole = 0
    key_bias: bool = True
    qk_norm: bool = False
    attention_inner_norm: bool = False
    gated_mlp: bool = False
    mlp_inner_norm: bool = False
    int8: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        patches = self.embed(images, train)  # [N, h, w, D]
        tokens = self.as_sequence(patches, train)  # [N, 1 + h * w, D]
        encoder = self.new_encoder(patches.shape[1:-1])
        tokens = encoder(tokens, leading=self.tokens_read, train=train)
        features = self.norm_and_pool(tokens)  # [N, D]
        return self.classify(features)

    @nn.compact
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        patches = self.embed(images, train)
        return [
            x[:, self.prefix :].reshape(patches.shape) for x in self.every_output(patches, train)
        ]

    @nn.compact
    def encode_patches(self, images: Array, kept: Array, train: bool = False) -> Array:
        """The normed tokens [N, prefix + K, D] of a pass on only the patches `kept` [N, K]."""
        patches = self.embed(images, train)
        tokens = self.as_sequence(patches, train)
        seen = jnp.take_along_axis(tokens[:, self.prefix :], kept[..., None], 1)
        tokens = jnp.concatenate([tokens[:, : self.prefix], seen], 1)
        tokens = self.new_encoder(patches.shape[1:-1])(tokens, train=train)
        return nn.LayerNorm(self.norm_eps, dtype=jnp.float32, name="norm")(tokens)

    def every_output(self, patches: Array, train: bool) -> list[Array]:
        """The tokens [N, T, D] after each block."""
        tokens = self.as_sequence(patches, train)
        return self.new_encoder(patches.shape[1:-1]).every_output(tokens, train=train)

    def embed(self, images: Array, train: bool) -> Array:
        fields = self.width, self.patch_size, self.dtype
        return PatchEmbedding(*fields, use_bias=not self.pre_norm, name="embedding")(images)

    def as_sequence(self, patches: Array, train: bool) -> Array:
        """The class tokens, the registers and the patches, with their positions added."""
        batch, *grid, width = patches.shape
        x, count = patches.reshape(batch, math.prod(grid), width), len(self.class_tokens)
        tokens = [self.param(name, nn.initializers.zeros, (1, width)) for name in self.class_tokens]
        x = prepend(jnp.concatenate(tokens), x) if tokens else x
        if self.positions != "none":
            x += self.position_table(tuple(grid), count)
        if self.registers:
            registers = self.param("register_token", kernel_init(0.02), (self.registers, width))
            x = jnp.concatenate([x[:, :count], prepend(registers, x[:, count:])], 1)
        if self.pre_norm:
            x = nn.LayerNorm(self.norm_eps, name="embedding_norm")(x)
        return dropout(self, x.astype(self.dtype), self.dropout, train)

    def position_table(self, grid: tuple[int, ...], prefix: int) -> Any:
        if self.positions == "sincos2d":
            return sincos_2d(grid, self.width, prefix)
        return LearnedPositions(self.width, prefix, self.position_resize, name="positions")(grid)

    def new_encoder(self, grid: tuple[int, ...]) -> Encoder:
        own, kept = self.block_changes(), pruned(self.kept_heads)
        changes = {n: own.get(n, {}) | kept.get(n, {}) for n in own | kept}
        fields = self.drop_path, self.remat, self.scan, self.block, changes
        return Encoder(self.depth, self.block_fields(grid), *fields, name="encoder")

    def block_fields(self, grid: tuple[int, ...]) -> dict[str, Any]:
        """What each block is built with. A subclass adds the fields of its own block here."""
        fields = {name: getattr(self, name) for name in (*_OF_ATTENTION, *_OF_BLOCKS)}
        rotation = None if self.rope == "none" else Rotation(self.rope, grid, self.prefix)
        return fields | dict(mlp_dropout=self.dropout, rotation=rotation)

    def block_changes(self) -> dict[int, dict[str, Any]]:
        """For the blocks that differ from the rest, by their index: the fields that differ."""
        return {}

    def norm_and_pool(self, tokens: Array) -> Array:
        norm = nn.LayerNorm(self.norm_eps, dtype=jnp.float32, name="norm")
        if self.norm_after_pool:
            return norm(tokens[:, self.prefix :].mean(1, jnp.float32))
        x = norm(tokens)
        if self.pool in ("token", "distilled"):
            return x[:, 0] if self.pool == "token" else x
        patches = x[:, self.prefix :]
        if self.pool == "attention":
            fields = {name: getattr(self, name) for name in _OF_ATTENTION}
            return AttentionPool(**fields, name="pool")(patches).astype(jnp.float32)
        mean = patches.mean(1)
        return mean if self.pool == "average" else jnp.concatenate([x[:, 0], mean], -1)

    def classify(self, features: Array) -> Array:
        if self.projection:
            features = nn.Dense(self.projection, use_bias=False, name="projection")(features)
        if self.pre_logits:
            features = jnp.tanh(nn.Dense(self.pre_logits, name="pre_logits")(features))
        return super().classify(features)

    @property
    def class_tokens(self) -> tuple[str, ...]:
        if self.pool in ("average", "attention") and not self.keep_class_token:
            return ()
        return ("class_token", "distillation_token")[: 1 + self.distillation_token]

    @property
    def prefix(self) -> int:
        """How many tokens come before the patches."""
        return len(self.class_tokens) + self.registers

    @property
    def tokens_read(self) -> int | None:
        """How many of the first tokens `pool` reads, if not all. The last block skips the rest."""
        return {"token": 1, "distilled": 2}.get(self.pool)

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.patch_size,) * self.depth

    def adapt(self, fit: Adaptation) -> None:
        if fit.changed("pool", "keep_class_token"):
            fit.allow("*_token", "positions/prefix", "pool", "head/distillation")
        if fit.changed("pool"):
            fit.keep_head &= "token_and_average" not in (self.pool, fit.before.get("pool"))
        if fit.changed("positions"):
            fit.allow("positions")
        if fit.before.get("registers", 0) != self.registers:
            fit.reset("register_token")
        for layer in ("projection", "pre_logits"):
            if fit.before.get(layer, 0) != getattr(self, layer):
                fit.reset(layer)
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
        if self.norm_after_pool and self.pool != "average":
            raise UserError(f'norm_after_pool needs pool="average", not {self.pool!r}.')
        if self.rope != "none" and (head := self.width // self.heads) % 4:
            raise UserError(f"rope needs heads whose width 4 divides, not {head}.")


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
