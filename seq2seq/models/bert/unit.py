"""UniT's classifier of texts (Hu and Singh, 2021): BERT, read by a decoder that is like DETR's."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from seq2seq.models.bert.model import Bert
from vit_jax.core.fields import Count
from vit_jax.layers.block import Visibility
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.models.common.model import check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.weights.adapt import Adaptation


class BertUnit(Bert):
    """Its logits come from the first of its queries. Without classes it is a plain BERT."""

    queries: Count = 25
    decoder_width: Count = 256
    decoder_depth: Count = 6
    decoder_heads: Count = 8
    decoder_mlp_dim: Count = 2048

    @nn.compact
    def classify(self, ids: Array, segments: Array | None, train: bool) -> Array:
        width, states = self.decoder_width, self.encode(ids, segments, train)
        context = Linear(width, dtype=self.dtype, name="projection")(states)
        table = self.param("query_table", nn.initializers.normal(1), (self.queries, width))
        seen = Visibility(None, context, (ids != self.pad_id)[:, None, None], positions=table[None])
        fields: Any = dict(mlp_dim=self.decoder_mlp_dim, heads=self.decoder_heads, dtype=self.dtype)
        fields |= dict(activation="relu", pre_norm=False, norm_eps=1e-5)
        start = jnp.zeros((ids.shape[0], *table.shape), self.dtype)
        first = Encoder(self.decoder_depth, fields, name="decoder")(start, seen, train=train)[:, 0]
        return self.head(
            nn.gelu(nn.Dense(width, name="pre_logits")(nn.LayerNorm(name="norm")(first)))
        )

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        if "queries" not in fit.before:
            fit.reset("head", "projection", "query_table", "decoder", "norm", "pre_logits")

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_heads(self.decoder_heads, self.decoder_width)


register_family("bert_unit", {"bert_unit": BertUnit})
