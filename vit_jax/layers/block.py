"""The residual block that all Transformers here are made of."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.attention import Attention
from vit_jax.layers.dropout import DropRate, drop_branch, dropout
from vit_jax.layers.intermediates import expose
from vit_jax.layers.mlp import Mlp
from vit_jax.runtime.meshes import keep_rows_in_place


class Visibility(NamedTuple):
    """What the tokens of a block may look at. By default, all of each other.

    Attributes:
      mask: for self-attention; broadcasts to [N, heads, T, keys].
      context: [N, S, C], which adds cross-attention.
      context_mask: broadcasts to [N, heads, T, S].
      slot: when decoding, where in the cache these tokens go. See `Attention`.
      bias: added to the scores of self-attention; broadcasts as `mask` does.
      positions, context_positions: added to the queries and the keys, but not to the values.
      places: where in the image each token is, for a block that samples around there.
    """

    mask: Array | None = None
    context: Array | None = None
    context_mask: Array | None = None
    slot: Array | int | None = None
    bias: Array | None = None
    positions: Array | None = None
    context_positions: Array | None = None
    places: Array | None = None


class Block(nn.Module):
    """Self-attention, cross-attention if there is a context, and an MLP, on tokens [N, T, D].

    A family whose tokens meet in another way overrides `mix_tokens`, or `mixers` if they meet more
    than once. For another MLP it overrides `feed_forward`, and to add other layers `transform`.
    Sows `intermediates/output`.

    Attributes:
      pre_norm: normalise each branch's input; otherwise, the sum after it.
      sandwich: a second norm ends each branch, as in CogView.
      layer_scale: if not 0, each branch is scaled by a learned vector that starts at this value.
      init_std: of the kernels; 0 for Xavier's.
      dropout: on each branch's output. `mlp_dropout` is on the MLP's hidden units.
      leading: if set, only so many leading tokens are computed and returned. They still attend to
        all tokens, so they equal those of the whole output.
      lean: see `attend`.
      kept_heads: after pruning, the heads that self-attention and cross-attention have left.
      key_bias, qk_norm, attention_inner_norm, rotation, int8: see `Attention`.
      gated_mlp, mlp_inner_norm: see `Mlp`.
    """

    mixer_name: ClassVar[str] = "attention"
    takes_leading: ClassVar[bool] = True  # Not inherited: a subclass may mix tokens in any way.

    mlp_dim: int
    heads: int = 1
    activation: str = "gelu_tanh"
    pre_norm: bool = True
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    layer_scale: float = 0.0
    init_std: float = 0.0
    dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    leading: int | None = None
    lean: bool = False
    dtype: Any = jnp.float32
    key_bias: bool = True
    qk_norm: bool = False
    attention_inner_norm: bool = False
    rotation: Callable[[Array], Array] | None = None
    gated_mlp: bool = False
    mlp_inner_norm: bool = False
    sandwich: bool = False
    kept_heads: tuple[int, ...] = ()
    int8: bool = False

    @nn.compact
    def __call__(self, x: Array, visibility: Visibility, drop_rate: DropRate, train: bool) -> Array:
        x = self.transform(keep_rows_in_place(x), visibility, drop_rate, train)
        expose(self, "output", x)
        return x

    def transform(
        self, x: Array, visibility: Visibility, drop_rate: DropRate, train: bool
    ) -> Array:
        """All of the block's branches in turn."""
        to_context = functools.partial(self.read_context, visibility=visibility, train=train)
        for name, mix in self.mixers(visibility, train).items():
            x = self.residual(name, x, mix, drop_rate, train)
        if visibility.context is not None:
            x = self.residual("cross_attention", x, to_context, drop_rate, train)
        return self.residual("mlp", x, lambda y: self.feed_forward(y, train), drop_rate, train)

    def residual(
        self, name: str, x: Array, branch: Callable[[Array], Array], rate: DropRate, train: bool
    ) -> Array:
        """`x` plus `branch`, with its norm, dropout, scale and stochastic depth."""
        norm = self.new_norm(f"{name}_norm", train)
        y = branch(norm(x) if self.pre_norm else x)
        y = self.new_norm(f"{name}_end_norm", train)(y) if self.sandwich else y
        y = dropout(self, y, self.dropout, train)
        y = drop_branch(
            self, scale_channels(self, f"{name}_scale", y, self.layer_scale), rate, train
        )
        x = keep_rows_in_place(self.skip(x, y.shape) + y)
        return x if self.pre_norm else norm(x)

    def skip(self, x: Array, shape: tuple[int, ...]) -> Array:
        """What is added to a branch's output of that `shape`."""
        return x[:, : shape[1]]

    def mixers(self, visibility: Visibility, train: bool) -> dict[str, Callable[[Array], Array]]:
        """The branches in which tokens meet, in order and by name."""
        mix = functools.partial(self.mix_tokens, visibility=visibility, train=train)
        return {self.mixer_name: mix}

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        keys, values = _keys_and_values(x, visibility.positions)
        how: Any = dict(values=values, mask=visibility.mask, bias=visibility.bias, train=train)
        attention = self.new_attention("attention")
        return attention(keys[:, : self.leading], keys, slot=visibility.slot, **how)

    def read_context(self, x: Array, visibility: Visibility, train: bool) -> Array:
        queries, _ = _keys_and_values(x, visibility.positions)
        keys, values = _keys_and_values(visibility.context, visibility.context_positions)
        how: Any = dict(mask=visibility.context_mask, once=visibility.slot is not None, train=train)
        return self.new_attention("cross_attention")(queries, keys, values=values, **how)

    def feed_forward(self, x: Array, train: bool) -> Array:
        return self.new_mlp("mlp", self.mlp_dim)(x, train=train)

    def new_attention(self, name: str, **more: Any) -> Attention:
        same = ("qkv_bias", "key_bias", "qk_norm", "norm_eps", "rotation", "lean", "init_std")
        fields = {field: getattr(self, field) for field in same} | more
        fields |= dict(dropout=self.attention_dropout, inner_norm=self.attention_inner_norm)
        if self.kept_heads:
            fields["kept"] = self.kept_heads[name == "cross_attention"]
        return Attention(self.heads, dtype=self.dtype, int8=self.int8, name=name, **fields)

    def new_mlp(self, name: str, hidden: int) -> Mlp:
        fields = self.activation, self.mlp_dropout, self.dtype, self.init_std, self.gated_mlp
        return Mlp(hidden, *fields, self.norm_eps * self.mlp_inner_norm, self.int8, name=name)

    def new_norm(self, name: str, train: bool) -> nn.Module:
        return nn.LayerNorm(self.norm_eps, dtype=self.dtype, name=name)


def _keys_and_values(tokens: Any, positions: Array | None) -> tuple[Array, Array | None]:
    return (
        (tokens, None) if positions is None else (tokens + positions.astype(tokens.dtype), tokens)
    )


def scale_channels(module: nn.Module, name: str, x: Array, start: float) -> Array:
    """LayerScale (Touvron et al., 2021), as the parameter `name` of `module`. Nothing for 0."""
    if not start:
        return x
    return x * module.param(name, nn.initializers.constant(start), x.shape[-1:]).astype(x.dtype)


def rematerialised(block: Any, on: bool, static: tuple[int, ...] = (4,)) -> Any:
    """The class `block`; if `on`, one that recomputes its activations in the backward pass."""
    return nn.remat(block, static_argnums=static) if on else block


class ReadingBlock(Block):
    """Its tokens read the context, and do not meet each other."""

    def mixers(self, visibility: Visibility, train: bool) -> dict[str, Callable[[Array], Array]]:
        return {}
