"""BERT (Devlin et al., 2019), on the Transformer's encoder."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from seq2seq.models.common import TextModel
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate, Whole
from vit_jax.layers.block import Visibility
from vit_jax.layers.dropout import dropout
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.mlp import Activation, activate
from vit_jax.layers.tokens import project
from vit_jax.models.common.model import check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.weights.adapt import Adaptation

# Depth and width. The first four are those of Turc et al. (2019).
_SHAPES = dict(
    tiny=(2, 128), mini=(4, 256), small=(4, 512), medium=(8, 512), base=(12, 768), large=(24, 1024)
)
SIZES: dict[str, dict[str, Any]] = {
    size: dict(depth=depth, width=width, heads=width // 64, mlp_dim=4 * width)
    for size, (depth, width) in _SHAPES.items()
}
_INIT = nn.initializers.truncated_normal(0.02)
_Dense = functools.partial(nn.Dense, kernel_init=_INIT)


class Bert(TextModel):
    """Takes ids [N, T], and the segment (0 or 1) of each.

    With `num_classes` it gives float32 logits [N, num_classes]. Without, it has the pretraining
    heads, and gives those of the tokens at `positions` [N, M], or at all, as [N, M, V], and those
    of the second segment being the true sequel (0) or a random one (1), as [N, 2].

    Attributes:
      pad_id: no token attends to these.
    """

    gives = "token states"

    width: Count = 768
    depth: Count = 12
    heads: Count = 12
    mlp_dim: Count = 3072
    max_positions: Count = 512
    pad_id: Whole = 0
    activation: Activation = "gelu_tanh"
    norm_eps: Rate = 1e-12
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.1
    remat: bool = False
    scan: bool = False

    def setup(self) -> None:
        self.embedding = _Embeddings(self.vocab_size, self.max_positions, self.width, self.norm_eps)
        fields = ("heads", "mlp_dim", "activation", "norm_eps", "dtype")
        block = {name: getattr(self, name) for name in (*fields, "dropout", "attention_dropout")}
        block |= dict(pre_norm=False, init_std=0.02)
        self.encoder = Encoder(self.depth, block, remat=self.remat, scan=self.scan)
        self.pooler = _Dense(self.width)
        if self.num_classes:
            self.head = _Dense(self.num_classes)
        else:
            self.token_head = _TokenHead(self.activation, self.norm_eps, self.dtype)
            self.next_head = _Dense(2)

    def __call__(
        self,
        ids: Array,
        segments: Array | None = None,
        positions: Array | None = None,
        train: bool = False,
    ) -> Any:
        if self.num_classes:
            return self.classify(ids, segments, train)
        x = self.encode(ids, segments, train)
        pooled = jnp.tanh(self.pooler(x[:, 0]))
        if positions is not None:
            x = jnp.take_along_axis(x, positions[..., None], 1)
        return self.token_head(x, self.embedding.tokens.embedding, train), self.next_head(pooled)

    def classify(self, ids: Array, segments: Array | None, train: bool) -> Array:
        pooled = jnp.tanh(self.pooler(self.encode(ids, segments, train, leading=1)[:, 0]))
        return self.head(dropout(self, pooled, self.dropout, train))

    def encode(
        self,
        ids: Array,
        segments: Array | None = None,
        train: bool = False,
        leading: int | None = None,
    ) -> Array:
        """The last block's states [N, T, width], or so many `leading` ones."""
        if ids.shape[1] > self.max_positions:
            raise UserError(f"{ids.shape[1]} tokens exceed max_positions ({self.max_positions}).")
        x = self.embedding(ids, jnp.zeros_like(ids) if segments is None else segments)
        x = dropout(self, x.astype(self.dtype), self.dropout, train)
        visibility = Visibility((ids != self.pad_id)[:, None, None])
        return self.encoder(x, visibility, leading=leading, train=train)

    def adapt(self, fit: Adaptation) -> None:
        """Each layer on top may be new or left out, but only as a whole."""
        ours, theirs = ({name.split("/")[1] for name in x} for x in (fit.wanted, fit.arrays))
        fit.allow(*{"pooler", "head", "token_head", "next_head"} - (ours & theirs))

    @staticmethod
    def example_inputs(shape: Any) -> tuple[Any, ...]:
        return (jnp.ones((1, 2), jnp.int32),)

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.heads, self.width)


class _Embeddings(nn.Module):
    vocab_size: int
    max_positions: int
    width: int
    norm_eps: float

    def setup(self) -> None:
        table = functools.partial(nn.Embed, features=self.width, embedding_init=_INIT)
        self.tokens, self.segments = table(self.vocab_size), table(2)
        self.positions = table(self.max_positions)
        self.norm = nn.LayerNorm(self.norm_eps)

    def __call__(self, ids: Array, segments: Array) -> Array:
        positions = self.positions.embedding[: ids.shape[1]]
        return self.norm(self.tokens(ids) + self.segments(segments) + positions)


class _TokenHead(nn.Module):
    activation: str
    norm_eps: float
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, table: Array, train: bool) -> Array:
        x = activate(self.activation, _Dense(x.shape[-1], dtype=self.dtype, name="dense")(x))
        x = nn.LayerNorm(self.norm_eps, dtype=self.dtype, name="norm")(x)
        bias = self.param("bias", nn.initializers.zeros, (len(table),))
        return project(x, table.astype(self.dtype), train) + bias


MODELS = {f"bert_{size}": functools.partial(Bert, **options) for size, options in SIZES.items()}
register_family("bert", MODELS)
