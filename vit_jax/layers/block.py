"""The one residual block."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.attention import Attention
from vit_jax.layers.drop_path import drop_path
from vit_jax.layers.intermediates import expose
from vit_jax.layers.mlp import Mlp


class Block(nn.Module):
    """Pre-norm self-attention and MLP on tokens [N, T, D]. Sows `intermediates/output`.

    Attributes:
      leading: if set, only so many leading tokens are computed and returned. They still attend to
        all tokens, so they equal those of the whole output.
    """

    heads: int
    mlp_dim: int
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    leading: int | None = None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array, drop_rate: float | Array | None, train: bool) -> Array:
        norm = functools.partial(nn.LayerNorm, epsilon=self.norm_eps, dtype=self.dtype)
        attention = Attention(
            self.heads, self.qkv_bias, self.attention_dropout, self.dtype, name="attention"
        )
        mlp = Mlp(self.mlp_dim, self.activation, self.dropout, self.dtype, name="mlp")

        def regularize(branch: Array) -> Array:
            branch = nn.Dropout(self.dropout, deterministic=not train)(branch)
            if train and drop_rate is not None:
                branch = drop_path(branch, drop_rate, self.make_rng("dropout"))
            return branch

        y = norm(name="attention_norm")(x)
        x = x[:, : self.leading] + regularize(attention(y[:, : self.leading], y, train=train))
        x = x + regularize(mlp(norm(name="mlp_norm")(x), train=train))
        expose(self, "output", x)
        return x
