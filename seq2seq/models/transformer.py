"""The Transformer (Vaswani et al., 2017, "Attention Is All You Need")."""

import functools
from typing import Annotated, Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from seq2seq.models.common import EncoderDecoder
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate, Several, one_of
from vit_jax.core.tokens import PAD
from vit_jax.layers.block import Visibility
from vit_jax.layers.dropout import dropout
from vit_jax.layers.encoder import Encoder, pruned
from vit_jax.layers.mlp import Activation
from vit_jax.layers.tokens import TokenEmbeddings, sinusoids
from vit_jax.layers.writing import next_visibility, start_search
from vit_jax.models.common.registry import register_family

SIZES: dict[str, dict[str, Any]] = {
    "small": dict(width=128, encoder_depth=3, decoder_depth=2, heads=4, mlp_dim=512),
    "base": dict(width=512, heads=8, mlp_dim=2048),
    "big": dict(width=1024, heads=16, mlp_dim=4096, dropout=0.3),
}


class Transformer(EncoderDecoder):
    """The defaults are the paper's base model.

    Attributes:
      pre_norm: normalise each branch's input and each stack's output, instead of each sum.
      positions: "sinusoid" (interleaved), "sinusoid_halves" (as in Marian) or "learned".
      max_positions: the rows of learned positions, and the longest translation.
      tie_embeddings: one table for the source, the target and the output.
      int8: the blocks multiply 8-bit integers.
      kept_heads: the heads that each attention has left, once `compress` has removed some.
        The decoder's come first.
    """

    width: Count = 512
    encoder_depth: Count = 6
    decoder_depth: Count = 6
    heads: Count = 8
    mlp_dim: Count = 2048
    pre_norm: bool = False
    positions: Annotated[str, one_of(("sinusoid", "sinusoid_halves", "learned"))] = "sinusoid"
    max_positions: Count = 512
    tie_embeddings: bool = True
    activation: Activation = "relu"
    norm_eps: Rate = 1e-6
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.0
    mlp_dropout: Rate = 0.0
    remat: bool = False
    scan: bool = False
    kept_heads: Several[Count] = ()
    int8: bool = False

    def setup(self) -> None:
        sizes = self.vocab_size, self.width
        self.embedding = TokenEmbeddings(*sizes, self.tie_embeddings, self.dtype)
        if self.positions == "learned":
            init, shape = nn.initializers.normal(0.5**0.5), (self.max_positions, self.width)
            self.learned = {
                side: self.param(f"{side}_positions", init, shape) for side in ("source", "target")
            }
        fields = ("heads", "mlp_dim", "activation", "pre_norm", "norm_eps", "dtype", "int8")
        rates = ("dropout", "attention_dropout", "mlp_dropout")
        block = {field: getattr(self, field) for field in (*fields, *rates)}
        stack = functools.partial(Encoder, block=block, remat=self.remat, scan=self.scan)
        kept, split = self.kept_heads, 2 * self.decoder_depth
        self.encoder = stack(self.encoder_depth, changes=pruned(kept[split:]))
        self.decoder = stack(self.decoder_depth, changes=pruned(kept[:split], 2))
        if self.pre_norm:
            self.encoder_norm = nn.LayerNorm(self.norm_eps, dtype=self.dtype)
            self.decoder_norm = nn.LayerNorm(self.norm_eps, dtype=self.dtype)

    def __call__(self, source: Array, target: Array, train: bool = False) -> Array:
        length = target.shape[1]
        causal = jnp.tri(length, dtype=bool)
        visibility = Visibility(causal, self.encode(source, train), _padding_mask(source))
        return self._decode(target, self._positions("target", length), visibility, train)

    def encode(self, source: Array, train: bool = False) -> Array:
        """[N, S] -> [N, S, width]."""
        x = self.embedding.read_source(source) + self._positions("source", source.shape[1])
        x = dropout(self, x.astype(self.dtype), self.dropout, train)
        x = self.encoder(x, Visibility(_padding_mask(source)), train=train)
        return self.encoder_norm(x) if self.pre_norm else x

    def start(self, source: Array, beam: int, length: int) -> None:
        start_search(self, self.encode(source), _padding_mask(source), beam, length)

    def step(self, tokens: Array, parents: Array, index: Array | int) -> Array:
        visibility, length = next_visibility(self, parents, index)
        return self._decode(tokens, self._positions("target", length)[index], visibility, False)

    @property
    def alignment(self) -> str:
        """The last block but one tends to align best."""
        return f"decoder/block_{max(self.decoder_depth - 2, 0)}/cross_attention/weights"

    def _decode(
        self, target: Array, positions: Array, visibility: Visibility, train: bool
    ) -> Array:
        x = self.embedding.read_target(target) + positions
        x = dropout(self, x.astype(self.dtype), self.dropout, train)
        x = self.decoder(x, visibility, train=train)
        return self.embedding.logits(self.decoder_norm(x) if self.pre_norm else x, train)

    def _positions(self, side: str, length: int) -> Array:
        if self.positions != "learned":
            interleaved = self.positions == "sinusoid"
            return jnp.asarray(sinusoids(length, self.width, interleaved=interleaved))
        if length > self.max_positions:
            raise UserError(f"{length} tokens exceed max_positions ({self.max_positions}).")
        return jnp.asarray(self.learned[side][:length])

    @nn.nowrap
    def check(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise UserError(f"heads ({self.heads}) and 2 must divide width ({self.width}).")


def _padding_mask(source: Array) -> Array:
    """[N, S] -> a mask [N, 1, 1, S] that hides padding."""
    return (source != PAD)[:, None, None]


MODELS = {f"transformer_{k}": functools.partial(Transformer, **v) for k, v in SIZES.items()}
register_family("transformer", MODELS)
