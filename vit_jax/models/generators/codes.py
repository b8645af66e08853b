"""Transformers that write a VQ-GAN's codes: its prior, DALL-E and CogView."""

import functools
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count, one_of
from vit_jax.core.tokens import PAD
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.embeddings import LearnedPositions
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.models.common.head import Head
from vit_jax.models.common.model import Options
from vit_jax.models.common.registry import register_head
from vit_jax.models.generators.sequence import Autoregressive, Shape, places_of
from vit_jax.models.generators.vqgan.model import Vqgan

_REACH = 5  # Of the convolutional mask, to each side.
_INIT = nn.initializers.normal(0.02)


class Prior(Autoregressive, Head):
    """The Transformer of Esser et al. (2021). Its backbone is the VQ-GAN.

    Attributes:
      sandwich: a second norm ends each branch.
      masks: with "sparse" a code sees only its row or its column, and in the last block a window.
    """

    gives = "bits of codes"
    stands_on = Vqgan
    small_options: ClassVar[Options] = dict(width=96, depth=3, heads=3, mlp_dim=256)

    width: Count = 1024
    depth: Count = 24
    heads: Count = 16
    mlp_dim: Count = 4096
    sandwich: bool = False
    masks: Annotated[str, one_of(("full", "sparse"))] = "full"

    def to_tokens(self, images: Array) -> Array:
        codes = jax.lax.stop_gradient(self.backbone.encode(images))
        return codes.reshape(images.shape[0], self.length(images.shape[1:]))

    def to_images(self, tokens: Array, shape: Shape) -> Array:
        return self.backbone.decode(tokens.reshape(tokens.shape[0], *self.grid(shape)))

    @nn.nowrap
    def grid(self, shape: Shape) -> tuple[int, int]:
        return shape[0] // self.backbone.stride, shape[1] // self.backbone.stride

    @nn.compact
    def logits(
        self, before: Array, condition: Array, shape: Shape, slot: Any = None, train: bool = False
    ) -> Array:
        x = self.embed(
            before, places_of(before, slot), 0, self.backbone.codes, shape
        ) + self.of_class(condition)
        return self.predict(
            self.transform(x, 0, shape, slot, train), self.backbone.codes, "code_logits"
        )

    def embed(self, before: Array, places: Array, prefix: int, size: int, shape: Shape) -> Array:
        table = LearnedPositions(self.width, prefix, name="positions")(self.grid(shape))
        tokens = nn.Embed(size, self.width, embedding_init=_INIT, name="embedding")(before)
        return tokens * (places > 0)[:, None] + table[places]

    def transform(self, x: Array, prefix: int, shape: Shape, slot: Any, train: bool) -> Array:
        fields = self.block_fields() | dict(sandwich=self.sandwich, init_std=0.02)
        fields |= dict(layout=(prefix + 1, *self.grid(shape)))
        patterns = ["column" if n % 4 == 1 else "row" for n in range(self.depth - 1)] + ["window"]
        changes = {n: {"pattern": x} for n, x in enumerate(patterns) if self.masks == "sparse"}
        encoder = Encoder(
            self.depth, fields, remat=self.remat, kind=CausalBlock, changes=changes, name="encoder"
        )
        x = encoder(x.astype(self.dtype), Visibility(slot=slot), train=train)
        return nn.LayerNorm(dtype=self.dtype, name="norm")(x)

    def predict(self, x: Array, size: int, name: str) -> Array:
        return Linear(size, kernel_init=_INIT, dtype=jnp.float32, name=name)(x)


class TextToImage(Prior):
    """Its condition is a text [N, text_length], whose tokens it learns to write too.

    The ids of the text follow those of the codes, and each place has a padding token of its own.
    """

    gives = "bits of captioned codes"
    class_layers = ()

    text_vocabulary: Count = 16_384
    text_length: Count = 64

    @nn.nowrap
    def prefix(self, condition: Array) -> Array:
        pads = self.text_vocabulary + np.arange(self.text_length)
        return self.backbone.codes + jnp.where(condition == PAD, pads, condition)

    @nn.nowrap
    def no_condition(self, count: Any) -> Array:
        return jnp.full((count, self.text_length), PAD)

    @nn.compact
    def logits(
        self, before: Array, condition: Array, shape: Shape, slot: Any = None, train: bool = False
    ) -> Array:
        codes, length, places = self.backbone.codes, self.text_length, places_of(before, slot)
        size = codes + self.text_vocabulary + length
        x = self.transform(
            self.embed(before, places, length, size, shape), length, shape, slot, train
        )
        if slot is not None:  # A text is given, and never drawn.
            return self.predict(x, codes, "code_logits")
        is_own = (places < length)[:, None] == (np.arange(size) >= codes)
        both = self.predict(x, codes, "code_logits"), self.predict(x, size - codes, "text_logits")
        return jnp.where(is_own, jnp.concatenate(both, -1), -1e9)


class CausalBlock(Block):
    """
    Attributes:
      layout: the tokens before the image, which all later ones see, and its rows and columns.
      pattern: "full", "row", "column" or "window".
    """

    layout: tuple[int, int, int] = (1, 1, 1)
    pattern: str = "full"

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        mask = may_see(self.pattern, places_of(x, visibility.slot), *self.layout)
        return super().mix_tokens(x, visibility._replace(mask=mask), train)


def may_see(pattern: str, places: Array, prefix: int, rows: int, columns: int) -> Array:
    """[len(places), all tokens but the last]."""
    keys = jnp.arange(prefix + rows * columns - 1)
    back = places[:, None] - keys
    up, left = jnp.divmod(back + _REACH, columns)
    near: dict[str, Any] = dict(
        full=True,
        row=back <= columns,
        column=back % columns == 0,
        window=(up <= _REACH) & (left <= 2 * _REACH),
    )
    return (back >= 0) & ((keys < prefix) | near[pattern])


register_head("prior", Prior, "vqgan")
register_head("text_to_image", TextToImage, "vqgan")
_DALLE: Any = dict(width=3968, depth=64, heads=62, mlp_dim=15_872, masks="sparse", text_length=256)
register_head("dalle", functools.partial(TextToImage, **_DALLE), "vqgan")
_COGVIEW: Any = dict(
    width=2560, depth=48, heads=40, mlp_dim=10_240, sandwich=True, text_vocabulary=50_000
)
register_head("cogview", functools.partial(TextToImage, **_COGVIEW), "vqgan")
