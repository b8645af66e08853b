"""The Transformer's feed-forward network."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import one_of
from vit_jax.layers.dropout import dropout
from vit_jax.layers.linear import linear_layers
from vit_jax.runtime import hardware


def _gelu_by_erf(x: Array) -> Array:
    """As PyTorch writes it. jax's own takes `erfc`, which is slower."""
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": lambda x: _gelu_by_erf(x.astype(jnp.float32)).astype(x.dtype),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
}

Activation = Annotated[str, one_of(ACTIVATIONS)]


def activate(name: str, x: Array) -> Array:
    """A CPU and a GPU would keep its inner steps for the gradient, and a CPU would round each."""
    if hardware.platform() == "tpu" or name.startswith("relu"):
        return ACTIVATIONS[name](x)
    if hardware.platform() != "cpu":
        return jax.checkpoint(ACTIVATIONS[name])(x)

    def in_float32(x: Array) -> Array:
        return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)

    return jax.checkpoint(in_float32, prevent_cse=False)(x)


class Mlp(nn.Module):
    """[..., D] -> [..., hidden] -> [..., D].

    Attributes:
      gated: the activation of a second layer multiplies the hidden units. With "silu", SwiGLU.
      inner_norm_eps: if not 0, a LayerNorm with this epsilon comes before the last layer.
      int8: its layers multiply 8-bit integers.
    """

    hidden: int
    activation: str = "gelu_tanh"
    dropout: float = 0.0
    dtype: Any = jnp.float32
    init_std: float = 0.0
    gated: bool = False
    inner_norm_eps: float = 0.0
    int8: bool = False

    @nn.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        dense = linear_layers(self.init_std, self.dtype, self.int8)
        y = dense(self.hidden, name="up")(x)
        if self.gated:
            y *= activate(self.activation, dense(self.hidden, name="gate")(x))
        else:
            y = activate(self.activation, y)
        y = dropout(self, y, self.dropout, train)
        if self.inner_norm_eps:
            y = nn.LayerNorm(self.inner_norm_eps, dtype=self.dtype, name="inner_norm")(y)
        return dense(x.shape[-1], name="down")(y)
