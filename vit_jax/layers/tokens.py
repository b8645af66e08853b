"""From ids to vectors and back, and the positions of a sentence."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class TokenEmbeddings(nn.Module):
    """Tables [V, width] for the source, the target and the output; one for all three if `tied`."""

    vocab_size: int
    width: int
    tied: bool
    dtype: Any = jnp.float32

    def setup(self) -> None:
        init, shape = nn.initializers.normal(self.width**-0.5), (self.vocab_size, self.width)
        names = ("shared",) if self.tied else ("source", "target", "output")
        self.tables = [nn.Embed(*shape, embedding_init=init, name=name) for name in names]

    def read_source(self, ids: Array) -> Array:
        return self.tables[0](ids) * self.width**0.5

    def read_target(self, ids: Array) -> Array:
        return self.tables[0 if self.tied else 1](ids) * self.width**0.5

    def logits(self, x: Array, train: bool = False) -> Array:
        """[..., width] -> float32 [..., V]."""
        return project(x.astype(self.dtype), self.tables[-1].embedding.astype(self.dtype), train)


def project(x: Array, table: Array, train: bool) -> Array:
    """[..., width] and [V, width] -> float32 [..., V]."""
    # The custom gradient is for training only, since it rules out forward-mode derivatives.
    return (_project_for_training if train else _project)(x, table)


def _project(x: Array, table: Array) -> Array:
    return jnp.einsum("...d,vd->...v", x, table, preferred_element_type=jnp.float32)


def _project_backward(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Transposes `x`, where XLA on a CPU would transpose the far larger gradient of the logits."""
    (x, table), keep = inputs, jax.lax.optimization_barrier
    grad = grad.astype(x.dtype)
    columns = keep(x.reshape(-1, x.shape[-1]).T)
    return grad @ table, keep(columns @ grad.reshape(-1, len(table))).T


_project_for_training = jax.custom_vjp(_project)
_project_for_training.defvjp(lambda *inputs: (_project(*inputs), inputs), _project_backward)


def sinusoids(length: int, width: int, *, interleaved: bool) -> np.ndarray:
    """[length, width]: sin and cos alternate, as in the paper, or fill a half each."""
    angles = np.arange(length)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    table = np.stack([np.sin(angles), np.cos(angles)], axis=2 if interleaved else 1)
    return table.reshape(length, width).astype(np.float32)
