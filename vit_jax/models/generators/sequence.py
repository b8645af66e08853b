"""What the models share that write an image token by token: their likelihood, and sampling."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.fields import Count, Rate
from vit_jax.core.trees import Variables
from vit_jax.layers.sampling import OPEN, sample
from vit_jax.models.common.model import Model, Options, check_heads

Shape = Sequence[int]  # Of an image.


class Autoregressive(Model, abc.ABC):
    """Images [N, H, W, C] -> the bits [N] that it needs for each of their tokens, on average.

    A condition is a class [N], where `num_classes` stands for none.
    """

    class_layers: ClassVar[tuple[str, ...]] = ("classes",)
    small_options: ClassVar[Options] = {}

    width: Count = 512
    depth: Count = 12
    heads: Count = 4
    mlp_dim: Count = 2048
    dropout: Rate = 0.0
    remat: bool = False

    @abc.abstractmethod
    def to_tokens(self, images: Array) -> Array:
        """[N, T], row by row."""

    @abc.abstractmethod
    def to_images(self, tokens: Array, shape: Shape) -> Array: ...

    @abc.abstractmethod
    def grid(self, shape: Shape) -> tuple[int, int]:
        """The rows and the columns of the tokens."""

    @abc.abstractmethod
    def logits(
        self, before: Array, condition: Array, shape: Shape, slot: Any = None, train: bool = False
    ) -> Array:
        """Float32 [N, T, V], from the token `before` each. The first of those is not read.

        With `slot`, they are the one token at that place, and the cache holds the earlier ones.
        """

    def __call__(self, images: Array, condition: Array | None = None, train: bool = False) -> Array:
        condition = self.no_condition(images.shape[0]) if condition is None else condition
        losses = self.losses(images, condition, train)
        return losses[:, losses.shape[1] - self.length(images.shape[1:]) :].mean(1) / jnp.log(2)

    def losses(self, images: Array, condition: Array, train: bool = False) -> Array:
        """The cross-entropy [N, T] of each token, among them any of the condition."""
        tokens = jnp.concatenate([self.prefix(condition), self.to_tokens(images)], 1)
        logits = self.logits(jnp.roll(tokens, 1, 1), condition, images.shape[1:], train=train)
        if self.is_initializing():
            self.to_images(tokens[:, -self.length(images.shape[1:]) :], images.shape[1:])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens)

    @nn.nowrap
    def draw(
        self, variables: Variables, keys: Array, condition: Array, shape: Shape, **how: Any
    ) -> Any:
        """New images [N, *shape]. `how` goes to `sample`."""

        def step(cache: Variables, previous: Array, index: Any) -> Any:
            inputs = previous[:, None], condition, shape, index
            logits, updated = self.apply(
                {**variables, **cache}, *inputs, method="logits", mutable="cache"
            )
            return logits[:, 0], updated

        length, start = self.length(shape), jnp.zeros(keys.shape, jnp.int32)
        given = jnp.pad(self.prefix(condition), [(0, 0), (0, length)], constant_values=OPEN)
        tokens = sample(step, start, given, keys, **how)
        return self.apply(variables, tokens[:, -length:], shape, method="to_images")

    @nn.nowrap
    def prefix(self, condition: Array) -> Array:
        """The tokens [N, P] that stand before the image's."""
        return jnp.zeros((condition.shape[0], 0), jnp.int32)

    @nn.nowrap
    def no_condition(self, count: Any) -> Array:
        return jnp.full((count,), self.num_classes)

    @nn.nowrap
    def length(self, shape: Shape) -> int:
        rows, columns = self.grid(shape)
        return rows * columns

    def of_class(self, condition: Array) -> Array:
        """[N, 1, width], to add to every token."""
        init = nn.initializers.normal(0.02)
        return nn.Embed(self.num_classes + 1, self.width, embedding_init=init, name="classes")(
            condition
        )[:, None]

    @nn.nowrap
    def block_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("heads", "mlp_dim", "dropout", "dtype")}

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.heads, self.width)


def places_of(tokens: Array, slot: Any) -> Array:
    """[T], for the arguments of `logits`."""
    return jnp.arange(tokens.shape[1]) + (0 if slot is None else slot)
