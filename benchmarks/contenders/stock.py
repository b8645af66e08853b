"""The baseline: a float32 ViT of Flax's stock layers, and the plain AdamW step for it."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from contenders.protocol import CLASSES, Case

OPTIMIZER = optax.adamw(1e-4)


class StockViT(nn.Module):
    width: int
    depth: int
    heads: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(self.width, (16, 16), strides=16, padding="VALID")(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x)[:, 0])


def initial_state(case: Case) -> Any:
    images = jnp.zeros((1, case.resolution, case.resolution, 3))
    variables = StockViT(*case.dimensions).init(jax.random.key(0), images)
    return variables, OPTIMIZER.init(variables)


def training_step(case: Case) -> Callable[[Any, Array, Array], Any]:
    def loss(variables: Any, images: Array, labels: Array) -> Array:
        logits: Any = StockViT(*case.dimensions).apply(variables, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, images: Array, labels: Array) -> Any:
        variables, optimizer = state
        value, grads = jax.value_and_grad(loss)(variables, images, labels)
        updates, optimizer = OPTIMIZER.update(grads, optimizer, variables)
        return (optax.apply_updates(variables, updates), optimizer), value

    return step
