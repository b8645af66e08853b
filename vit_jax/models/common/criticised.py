"""A model that makes pictures, and may hold a critic that learns to tell them from real ones."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.convolution import plain_conv
from vit_jax.models.common.model import Model, Options
from vit_jax.weights.adapt import Adaptation

CRITIC = "critic"  # The name of its module.


class Criticised(Model):
    """A subclass calls `initialise_critic` on its output.

    Attributes:
      small_options: for a CPU.
      has_critic: it holds one, which only training uses.
      critic_width, critic_depth: of its first layer, and how often it halves the picture.
    """

    class_layers = ()
    small_options: ClassVar[Options] = {}
    spectral_critic: ClassVar[bool] = True

    has_critic: bool = False
    critic_width: Count = 64
    critic_depth: Count = 3

    @nn.compact
    def criticise(self, pictures: Array) -> Array:
        """Images or clips -> float32 [N, patches]: the higher, the more real a patch looks."""
        sizes = self.critic_width, self.critic_depth, self.spectral_critic
        return _PatchCritic(*sizes, name=CRITIC)(pictures.astype(self.dtype))

    def initialise_critic(self, pictures: Array) -> None:
        if self.has_critic and self.is_initializing():
            self.criticise(pictures)

    def adapt(self, fit: Adaptation) -> None:
        fit.allow(CRITIC)


class _PatchCritic(nn.Module):
    width: int
    depth: int
    spectral: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for n in range(self.depth):
            x = nn.leaky_relu(self._convolved(x, self.width * min(2**n, 8), f"conv_{n}", 4, 2), 0.2)
        scores = jnp.float32(self._convolved(x, 1, "out", 3, 1))
        return scores.reshape(x.shape[0], scores.size // x.shape[0])

    def _convolved(self, x: Array, features: int, name: str, size: int, stride: int) -> Array:
        how: Any = dict(stride=stride, same=True, spectral=self.spectral)
        if x.ndim == 4:
            return plain_conv(x, features, name, size, **how)
        # A convolution over three frames is one over their channels side by side.
        padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
        stacked = jnp.concatenate([padded[:, n : n + x.shape[1]] for n in range(3)], -1)
        y = plain_conv(stacked.reshape(-1, *stacked.shape[2:]), features, name, size, **how)
        return y.reshape(*x.shape[:2], *y.shape[1:])
