"""BERT (Devlin et al., 2019), on the Transformer's encoder."""

import functools
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from seq2seq.models.common import TextModel
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate, Several, Whole, one_of
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.dropout import dropout
from vit_jax.layers.encoder import Encoder, pruned
from vit_jax.layers.mlp import ACTIVATIONS, Activation, activate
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
_POOLERS = {"tanh": jnp.tanh, **ACTIVATIONS}
_Dense = functools.partial(nn.Dense, kernel_init=_INIT)


class Bert(TextModel):
    """Takes ids [N, T], and the segment (0 or 1) of each.

    With `num_classes` it gives float32 logits [N, num_classes]. Without, it has the pretraining
    heads, and gives those of the tokens at `positions` [N, M], or at all, as [N, M, V], and those
    of the second segment being the true sequel (0) or a random one (1), as [N, 2].

    Attributes:
      pad_id: no token attends to these.
      segment_count: DistilBERT has no table of segments, and RoBERTa one with a single row.
      pooler_activation: on the first token's state, before the head.
      int8: the blocks multiply 8-bit integers.
      kept_heads: the heads that each attention has left, once `compress` has removed some.
    """

    gives = "token states"
    block: ClassVar[type[Block]] = Block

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
    segment_count: Whole = 2
    pooler_activation: Annotated[str, one_of(_POOLERS)] = "tanh"
    kept_heads: Several[Count] = ()
    int8: bool = False

    def setup(self) -> None:
        sizes = self.vocab_size, self.max_positions, self.segment_count, self.width
        self.embedding = _Embeddings(*sizes, self.norm_eps)
        fields = ("heads", "mlp_dim", "activation", "norm_eps", "dtype", "int8")
        block = {name: getattr(self, name) for name in (*fields, "dropout", "attention_dropout")}
        block |= dict(pre_norm=False, init_std=0.02) | self.more_block_fields()
        how = self.remat, self.scan, self.block, pruned(self.kept_heads)
        self.encoder = Encoder(self.depth, block, 0.0, *how)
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
        pooled = self._pooled(x)
        if positions is not None:
            x = jnp.take_along_axis(x, positions[..., None], 1)
        return self.token_head(x, self.embedding.tokens.embedding, train), self.next_head(pooled)

    def classify(self, ids: Array, segments: Array | None, train: bool) -> Array:
        pooled = self._pooled(self.encode(ids, segments, train, leading=1))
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

    @nn.nowrap
    def more_block_fields(self) -> dict[str, Any]:
        return {}

    def _pooled(self, states: Array) -> Array:
        return _POOLERS[self.pooler_activation](self.pooler(states[:, 0]))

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
    segment_count: int
    width: int
    norm_eps: float

    def setup(self) -> None:
        table = functools.partial(nn.Embed, features=self.width, embedding_init=_INIT)
        self.tokens, self.positions = table(self.vocab_size), table(self.max_positions)
        if self.segment_count:
            self.segments = table(self.segment_count)
        self.norm = nn.LayerNorm(self.norm_eps)

    def __call__(self, ids: Array, segments: Array) -> Array:
        x = self.tokens(ids)
        if self.segment_count:
            x += self.segments(jnp.minimum(segments, self.segment_count - 1))
        return self.norm(x + self.positions.embedding[: ids.shape[1]])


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
MODELS["distilbert_base"] = functools.partial(
    MODELS["bert_base"], depth=6, segment_count=0, pooler_activation="relu"
)
MODELS["tinybert_4"] = functools.partial(Bert, depth=4, width=312, heads=12, mlp_dim=1200)
MODELS["roberta_base"] = functools.partial(MODELS["bert_base"], segment_count=1, norm_eps=1e-5)
register_family("bert", MODELS)
