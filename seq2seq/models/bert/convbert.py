"""ConvBERT (Jiang et al., 2020): half of BERT's heads become convolutions that the text steers."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from seq2seq.models.bert.model import SIZES, Bert
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.linear import kernel_init, linear_layers
from vit_jax.models.common.registry import register_family


class MixedBlock(Block):
    """Of its `heads`, half attend, and half mix the `taps` tokens about each.

    Both convolutions read padding as zeros, as they do what lies beyond a text's end. So a result
    does not depend on the padding, unlike the official code's.
    """

    taps: int = 9

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        assert visibility.mask is not None
        is_real, width, heads = visibility.mask[:, 0, 0, :, None], x.shape[-1], self.heads // 2
        linear, init = (
            linear_layers(self.init_std, self.dtype, self.int8),
            kernel_init(self.init_std),
        )
        attention = self.new_attention("attention", kept=heads)
        attended = attention(x, mask=visibility.mask, train=train)
        # The very product that the attention has made, so the compiler computes it once.
        own = {"params": attention.variables["params"]["query"]}
        query: Any = linear((heads, width // self.heads), parent=None).apply(own, x)
        query = query.reshape(*x.shape[:2], width // 2)

        spread = self.param("span_filter", init, (self.taps, width)).astype(self.dtype)
        filtered: Any = sum(y * spread[n] for n, y in enumerate(self._around(x * is_real)))
        key = linear(width // 2, name="span_key")(filtered)
        weights = jax.nn.softmax(
            jnp.float32(linear((heads, self.taps), name="span_taps")(query * key))
        ).astype(self.dtype)
        values = linear((heads, width // self.heads), name="span_value")(x) * is_real[..., None]
        mixed: Any = sum(y * weights[..., n, None] for n, y in enumerate(self._around(values)))
        return attended + linear(width, axis=(-2, -1), use_bias=False, name="span_out")(mixed)

    def _around(self, x: Array) -> list[Array]:
        padded = jnp.pad(x, [(0, 0), (self.taps // 2,) * 2, *[(0, 0)] * (x.ndim - 2)])
        return [padded[:, n : n + x.shape[1]] for n in range(self.taps)]


class ConvBert(Bert):
    """
    Attributes:
      taps: the tokens that each convolution spans.
    """

    block: ClassVar[type[Block]] = MixedBlock

    taps: Count = 9

    @nn.nowrap
    def more_block_fields(self) -> dict[str, Any]:
        return {"taps": self.taps}

    @nn.nowrap
    def check(self) -> None:
        super().check()
        if self.heads % 2 or not self.taps % 2:
            raise UserError(f"heads ({self.heads}) must be even, and taps ({self.taps}) odd.")
        if self.kept_heads:
            raise UserError(
                "A ConvBERT's heads cannot be removed: the convolutions share their queries."
            )


MODELS = {
    f"convbert_{size}": functools.partial(
        ConvBert, **SIZES[size], pooler_activation="gelu_exact", activation="gelu_exact"
    )
    for size in ("mini", "base")
}
register_family("convbert", MODELS)
