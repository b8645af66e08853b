"""The head that Image GPT is pretrained with."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.layers.linear import kernel_init
from vit_jax.layers.sampling import OPEN, sample
from vit_jax.models.common.head import Head
from vit_jax.models.common.registry import register_head
from vit_jax.models.igpt.model import PALETTE, ImageGPT


class NextPixel(Head):
    """Images [N, H, W, C] -> features: the means of four blocks about the middle, side by side.

    The last blocks attend to the next pixel more than to the image.
    """

    gives = "next pixels"

    def setup(self) -> None:
        self.colour = nn.Dense(self.backbone.colours, use_bias=False, kernel_init=kernel_init(0.02))

    def __call__(self, images: Array, train: bool = False) -> Array:
        return self.guess(images, train)[2]

    def guess(self, images: Array, train: bool = False) -> tuple[Array, Array, Array]:
        """Logits [N, H * W, colours], each image's loss for a pixel [N], and its features."""
        maps, ids = self.backbone.feature_maps(images, train), self.backbone.quantize(images)
        logits = self.colour(self.backbone.norm(maps[-1])).reshape(
            *ids.shape, self.backbone.colours
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean(1)
        gap = max(len(maps) // 8, 1)
        middle = map(jnp.float32, maps[max(len(maps) // 2 - 2 * gap, 0) :: gap][:4])
        normed = (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) for x in middle)
        return logits, losses, jnp.concatenate([x.mean((1, 2)) for x in normed], -1)

    def next_logits(self, previous: Array, index: Array | int, grid: tuple[int, int]) -> Array:
        return self.colour(self.backbone.norm(self.backbone.next_state(previous, index, grid)))

    @nn.nowrap
    def complete(self, variables: Variables, images: Array, given: int, key: Array) -> Array:
        """The images with all but their first `given` pixels drawn anew, one after another."""
        ids: Any = self.apply(variables, images, method=_quantize)
        own, grid = {name: variables[name] for name in ("params", PALETTE)}, images.shape[1:3]

        def step(cache: Variables, previous: Array, index: Array | int) -> Any:
            inputs = previous, index, grid
            return self.apply(own | cache, *inputs, method="next_logits", mutable="cache")

        start, kept = jnp.full(len(images), self.backbone.colours), jnp.arange(ids.shape[1]) < given
        drawn = sample(step, start, jnp.where(kept, ids, OPEN), jax.random.split(key, len(images)))
        colours = jnp.asarray(own[PALETTE]["backbone"]["palette"]["colours"])
        return colours[drawn].reshape(images.shape)

    @nn.nowrap
    def check(self) -> None:
        if not isinstance(self.backbone, ImageGPT):
            raise UserError("Only an Image GPT, such as igpt_s, can predict the next pixel.")


def _quantize(model: NextPixel, images: Array) -> Array:
    return model.backbone.quantize(images)


register_head("next_pixel", NextPixel, "igpt_s")
