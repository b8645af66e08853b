"""The recurrent encoder."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.attention import Attention, attend
from vit_jax.layers.dropout import dropout

CELLS = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}
SELF_ATTENTIONS = ("none", "dot", "qkv")


class RnnEncoder(nn.Module):
    """Embeddings [N, S, E] and their mask [N, S] -> states [N, S, hidden], a summary [N, hidden].

    Two directions have half of `hidden` each. The summary is where each of them ended.
    """

    cell: str
    hidden: int
    depth: int
    bidirectional: bool
    self_attention: str
    dropout: float
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array, mask: Array, train: bool) -> tuple[Array, Array]:
        lengths = mask.sum(1)
        directions = ("forward", "backward") if self.bidirectional else ("forward",)
        size = self.hidden // len(directions)
        for layer in range(self.depth):
            x = dropout(self, x, self.dropout, train)
            outputs: list[Any] = []
            for direction in directions:
                cell = CELLS[self.cell](size, dtype=self.dtype, name=f"{direction}_{layer}")
                run = nn.RNN(cell, reverse=direction == "backward", keep_order=True)
                outputs.append(run(x, seq_lengths=lengths))
            x = jnp.concatenate(outputs, -1).astype(self.dtype)
        last = jnp.take_along_axis(x[..., :size], lengths[:, None, None] - 1, axis=1)[:, 0]
        summary = jnp.concatenate([last, x[:, 0, size:]], -1)

        visible = mask[:, None, None]
        if self.self_attention == "dot":
            head = x[:, :, None]
            x += attend(head, head, head, mask=visible)[:, :, 0]
        elif self.self_attention == "qkv":
            x += Attention(heads=1, dtype=self.dtype, name="attention")(x, mask=visible)
        return x * mask[..., None], summary
