"""Image captioning: a decoder reads the cells of a backbone's last map."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate
from vit_jax.layers.embeddings import as_tokens, sincos_2d
from vit_jax.layers.linear import Linear
from vit_jax.layers.writing import Writer
from vit_jax.models.common.head import Head
from vit_jax.models.common.model import Options, check_heads
from vit_jax.models.common.registry import register_head


class Writing(Head, abc.ABC):
    """A head with a decoder that writes text.

    Attributes:
      caption_length: the most tokens of a caption, with the one that ends it.
      caption_vocabulary: the number of tokens that there are.
    """

    class_layers = ()
    small_options: ClassVar[Options] = dict(
        caption_width=192, caption_depth=2, caption_heads=4, caption_mlp_dim=384
    )

    caption_width: Count = 512
    caption_depth: Count = 6
    caption_heads: Count = 8
    caption_mlp_dim: Count = 2048
    caption_dropout: Rate = 0.1
    caption_length: Count = 32
    caption_vocabulary: Count = 8000

    def setup(self) -> None:
        sizes = self.caption_vocabulary, self.caption_width, self.caption_depth
        self.writer = Writer(*sizes, self.block_fields())
        self.image_norm = nn.LayerNorm(dtype=self.dtype)
        self.projection = Linear(self.caption_width, dtype=self.dtype)

    @abc.abstractmethod
    def context(self, source: Array, train: bool = False) -> Array:
        """What the decoder reads, as [N, S, caption_width]."""

    def start(self, source: Array, beam: int, length: int) -> None:
        """With `step`, for `search.decode`."""
        self.writer.start(self.context(source), beam, length)

    def step(self, tokens: Array, parents: Array, index: Array | int) -> Array:
        return self.writer.step(tokens, parents, index)

    @nn.nowrap
    def block_fields(self) -> dict[str, Any]:
        sizes = dict(mlp_dim=self.caption_mlp_dim, heads=self.caption_heads)
        return dict(dropout=self.caption_dropout, dtype=self.dtype, **sizes)

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.caption_heads, self.caption_width)
        if self.caption_width % 4:
            raise UserError(f"caption_width must be a multiple of 4, not {self.caption_width}.")


class Captioner(Writing):
    """Images, and K texts' ids [N, K, T] for each -> logits [N, K, T, V] for each next token."""

    gives = "captions"
    cpu_side = 160

    def __call__(self, images: Array, ids: Any = None, train: bool = False) -> Array:
        ids = jnp.ones((images.shape[0], 1, 1), jnp.int32) if ids is None else ids
        context = self.context(images, train).repeat(ids.shape[1], 0)
        logits = self.writer(ids.reshape(-1, ids.shape[2]), context, train)
        return logits.reshape(*ids.shape, self.caption_vocabulary)

    def context(self, source: Array, train: bool = False) -> Array:
        cells = self.projection(self.image_norm(self.feature_maps(source, train)[-1]))
        places = sincos_2d(cells.shape[1:3], self.caption_width)
        return as_tokens(cells) + places.astype(cells.dtype)


register_head("captioner", Captioner)
