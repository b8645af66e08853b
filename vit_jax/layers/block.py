"""The one residual block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.attention import Attention
from vit_jax.layers.drop_path import drop_path
from vit_jax.layers.dropout import dropout
from vit_jax.layers.intermediates import expose
from vit_jax.layers.mlp import Mlp
from vit_jax.meshes import keep_rows_in_place


class Sight(NamedTuple):
    """What the tokens of a block may look at. By default, all of each other.

    Attributes:
      mask: for self-attention; broadcasts to [N, heads, T, keys].
      context: [N, S, C], which adds cross-attention.
      context_mask: broadcasts to [N, heads, T, S].
      slot: when decoding, where in the cache these tokens go. See `Attention`.
    """

    mask: Array | None = None
    context: Array | None = None
    context_mask: Array | None = None
    slot: Array | int | None = None


class Block(nn.Module):
    """Self-attention, cross-attention if there is a context, and an MLP, on tokens [N, T, D].

    Sows `intermediates/output`.

    Attributes:
      pre_norm: normalise each branch's input; otherwise, the sum after it.
      dropout: on each branch's output. `mlp_dropout` is on the MLP's hidden units.
      leading: if set, only so many leading tokens are computed and returned. They still attend to
        all tokens, so they equal those of the whole output.
      lean: see `attend`.
    """

    heads: int
    mlp_dim: int
    activation: str = "gelu_tanh"
    pre_norm: bool = True
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    leading: int | None = None
    lean: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, x: Array, sight: Sight, drop_rate: float | Array | None, train: bool
    ) -> Array:
        def residual(name: str, x: Array, branch: Callable[[Array], Array]) -> Array:
            norm = nn.LayerNorm(self.norm_eps, dtype=self.dtype, name=f"{name}_norm")
            y = dropout(self, branch(norm(x) if self.pre_norm else x), self.dropout, train)
            if train and drop_rate is not None:
                y = drop_path(y, drop_rate, self.make_rng("dropout"))
            x = keep_rows_in_place(x[:, : self.leading] + y)
            return x if self.pre_norm else norm(x)

        def attention(name: str) -> Attention:
            return Attention(
                self.heads, self.qkv_bias, self.attention_dropout, self.dtype, self.lean, name=name
            )

        def to_self(y: Array) -> Array:
            queries = y[:, : self.leading]
            return attention("attention")(queries, y, mask=sight.mask, slot=sight.slot, train=train)

        def to_context(y: Array) -> Array:
            return attention("cross_attention")(
                y, sight.context, mask=sight.context_mask, once=sight.slot is not None, train=train
            )

        mlp = Mlp(self.mlp_dim, self.activation, self.mlp_dropout, self.dtype, name="mlp")
        x = residual("attention", keep_rows_in_place(x), to_self)
        if sight.context is not None:
            x = residual("cross_attention", x, to_context)
        x = residual("mlp", x, lambda y: mlp(y, train=train))
        expose(self, "output", x)
        return x
