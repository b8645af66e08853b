"""Image Transformer (Parmar et al., 2018): each channel of each pixel is a token of 256 values."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.embeddings import LearnedPositions
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.models.common.model import Options
from vit_jax.models.common.registry import register_family
from vit_jax.models.generators.sequence import Autoregressive, Shape, places_of

_VALUES = 256
_BIAS_RATE = 8.0  # A bias is stored divided by this, so that it learns as much faster.
_NEIGHBOURS = ((1, 0), (1, -1), (1, 1), (0, 2))  # So many rows up, and so many pixels to the left.


class ImageTransformer(Autoregressive):
    """Its images are from -1 to 1.

    Attributes:
      span: the tokens fall into blocks of this length. Each sees its own and the one before.
    """

    takes = ("image",)
    gives = "bits of pixels"
    exact_input = True
    usual_shape = (32, 32, 3)
    small_options: ClassVar[Options] = dict(width=64, depth=2, mlp_dim=128)

    span: Count = 256

    def to_tokens(self, images: Array) -> Array:
        values = ((images + 1) * 127.5).round().clip(0, _VALUES - 1).astype(jnp.int32)
        return values.reshape(images.shape[0], self.length(images.shape[1:]))

    def to_images(self, tokens: Array, shape: Shape) -> Array:
        return tokens.reshape(tokens.shape[0], *shape) / 127.5 - 1

    @nn.nowrap
    def grid(self, shape: Shape) -> tuple[int, int]:
        return shape[0], shape[1] * shape[2]

    @nn.compact
    def logits(
        self, before: Array, condition: Array, shape: Shape, slot: Any = None, train: bool = False
    ) -> Array:
        places, channels = places_of(before, slot), shape[2]
        # Close values start with close vectors, which the model would take long to find out.
        waves = _waves(self.width)
        table = nn.Embed(
            channels * _VALUES,
            self.width,
            embedding_init=lambda *_: jnp.tile(waves, (channels, 1)),
            name="embedding",
        )
        x = table(before + (places - 1) % channels * _VALUES) * (places > 0)[:, None]
        x += LearnedPositions(self.width, name="positions")(self.grid(shape))[
            places
        ] + self.of_class(condition)
        nearest = tuple((up * shape[1] + left) * channels - 1 for up, left in _NEIGHBOURS)
        fields = self.block_fields() | dict(
            span=self.span, nearest=nearest, pre_norm=False, activation="relu"
        )
        encoder = Encoder(self.depth, fields, remat=self.remat, kind=LocalBlock, name="encoder")
        x = encoder(x.astype(self.dtype), Visibility(slot=slot), train=train)
        x = Linear(
            self.width,
            kernel_init=nn.initializers.normal(0.02),
            dtype=self.dtype,
            name="pre_logits",
        )(x)
        return Linear(
            _VALUES, kernel_init=lambda *_: waves.T / 2, dtype=jnp.float32, name="values"
        )(x)


class LocalBlock(Block):
    """Causal attention in blocks of `span`, with a bias for each head and distance.

    Attributes:
      nearest: the distances that the heads prefer at first.
    """

    span: int = 1
    nearest: tuple[int, ...] = (0,)

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        span, slot, length = self.span, visibility.slot, x.shape[1]
        preferred = np.resize(self.nearest, self.heads)[:, None] == np.arange(2 * span)
        table = _BIAS_RATE * self.param(
            "distance_bias", lambda _: jnp.float32(6 * preferred / _BIAS_RATE)
        )
        attention = self.new_attention("attention")
        if slot is not None:  # The cache is a ring of two blocks.
            distances: Any = (slot - jnp.arange(2 * span)[None]) % (2 * span)
            mask = distances <= jnp.minimum(slot, slot % span + span)
            return attention(x, mask=mask, bias=table[:, distances], slot=slot % (2 * span))
        count = -(-length // span)
        padded = jnp.pad(x, [(0, 0), (span, -length % span), (0, 0)]).reshape(
            x.shape[0], count + 1, span, x.shape[2]
        )
        distances = span + np.arange(span)[:, None] - np.arange(2 * span)
        mask = (distances >= 0) & (distances <= np.arange(count * span).reshape(count, 1, span, 1))
        context = jnp.concatenate([padded[:, :-1], padded[:, 1:]], 2)
        y = attention(padded[:, 1:], context, mask=mask, bias=table[:, distances], train=train)
        return y.reshape(x.shape[0], count * span, x.shape[2])[:, :length]


def _waves(width: int) -> Array:
    """[256, width]: sines and cosines of the value, from slow to fast."""
    rates = np.geomspace(np.pi / _VALUES / 2, 0.5, width)
    return jnp.float32(
        np.sin((np.arange(_VALUES)[:, None] - 127.5) * rates + np.arange(width) % 2 * np.pi / 2)
    )


register_family("image_transformer", {"image_transformer": ImageTransformer})
