"""Attention pooling (Zhai et al., 2022, "Scaling Vision Transformers")."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.attention import Attention
from vit_jax.layers.mlp import Mlp


class AttentionPool(nn.Module):
    """Tokens [N, T, D] -> [N, D]: a learned probe attends to them, and an MLP follows."""

    heads: int
    mlp_dim: int
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-6
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        batch, _, width = tokens.shape
        probe = self.param("probe", nn.initializers.xavier_uniform(), (1, width))
        probes = jnp.broadcast_to(probe, (batch, 1, width))
        x = Attention(self.heads, dtype=self.dtype, name="attention")(probes, tokens)[:, 0]
        y = nn.LayerNorm(self.norm_eps, dtype=self.dtype, name="mlp_norm")(x)
        return x + Mlp(self.mlp_dim, self.activation, dtype=self.dtype, name="mlp")(y)
