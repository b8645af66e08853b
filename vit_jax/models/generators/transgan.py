"""TransGAN (Jiang et al., 2021): a generator and a critic without any convolution."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count, Counts
from vit_jax.core.trees import Variables
from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.convolution import halve
from vit_jax.layers.embeddings import (
    LearnedPositions,
    PatchEmbedding,
    as_grid,
    as_tokens,
    check_patches,
    prepend,
)
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.layers.resize import to_space
from vit_jax.layers.windows import relative_bias
from vit_jax.models.common.criticised import CRITIC, Criticised
from vit_jax.models.common.model import Options, check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.models.generators.sequence import Shape


class TransGan(Criticised):
    """Images [N, H, W, C] -> the critic's score [N] for each. `draw` makes new ones.

    Attributes:
      width, depths: each stage doubles the sides of the one before, and has a quarter of its width.
      patch_size: the side of the pixels that a token of the last stage gives.
      critic_patch, critic_depth: of the critic's first scale. It has two.
    """

    takes = ("image",)
    gives = "scores of images"
    exact_input = True
    usual_shape = (32, 32, 3)
    small_options: ClassVar[Options] = dict(
        noise_width=32,
        width=64,
        depths=(2,),
        heads=2,
        mlp_ratio=2,
        patch_size=4,
        critic_width=64,
        critic_depth=1,
        critic_patch=4,
    )

    has_critic: bool = True
    noise_width: Count = 256
    width: Count = 1024
    depths: Counts = (5, 4, 2)
    heads: Count = 4
    mlp_ratio: Count = 4
    patch_size: Count = 1
    critic_width: Count = 384
    critic_patch: Count = 2

    def __call__(self, images: Array, train: bool = False) -> Array:
        if self.is_initializing():
            check_patches(images, self.patch_size * 2 ** (len(self.depths) - 1))
            self.paint(jnp.zeros((1, self.noise_width)), images.shape[1:])
        return self.criticise(images)[:, 0]

    @nn.compact
    def paint(self, noise: Array, shape: Shape, train: bool = False) -> Array:
        """[N, noise_width] -> float32 [N, *shape]."""
        stride = self.patch_size * 2 ** (len(self.depths) - 1)
        x = Linear(
            (shape[0] // stride, shape[1] // stride, self.width), dtype=self.dtype, name="first"
        )(noise)
        for n, depth in enumerate(self.depths):
            x = to_space(x, 2) if n else x
            x = _staged(x, depth, self._fields(x.shape[-1]), _GridBlock, f"stage_{n}")
        init = nn.initializers.normal(0.02)
        pixels = Linear(
            self.patch_size**2 * shape[2], kernel_init=init, dtype=jnp.float32, name="last"
        )(x)
        return to_space(pixels, self.patch_size)

    @nn.compact
    def criticise(self, pictures: Array) -> Array:
        fields = self._fields(self.critic_width)
        return _Critic(
            self.critic_width, self.critic_depth, self.critic_patch, fields, name=CRITIC
        )(pictures)

    @nn.nowrap
    def draw(self, variables: Variables, keys: Array, condition: Any, shape: Shape) -> Any:
        noise = jax.vmap(lambda key: jax.random.normal(key, (self.noise_width,)))(keys)
        return self.apply(variables, noise, shape, method="paint")

    @nn.nowrap
    def no_condition(self, count: Any) -> Array:
        return jnp.zeros((count,), jnp.int32)

    @nn.nowrap
    def _fields(self, width: int) -> dict[str, Any]:
        return dict(
            heads=self.heads, mlp_dim=self.mlp_ratio * width, qkv_bias=False, dtype=self.dtype
        )

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.heads * 4 ** (len(self.depths) - 1), self.width)
        check_heads(4 * self.heads, self.critic_width)


class _GridBlock(Block):
    """With a bias by relative position, and a norm without parameters."""

    size: tuple[int, ...] = (1, 1)

    def mix_tokens(self, x: Array, visibility: Visibility, train: bool) -> Array:
        shape = *(2 * side - 1 for side in self.size), self.heads
        table = self.param("relative_positions", nn.initializers.normal(0.02), shape)
        return super().mix_tokens(x, Visibility(bias=relative_bias(table, self.size)), train)

    def new_norm(self, name: str, train: bool) -> nn.Module:
        return nn.RMSNorm(1e-8, dtype=self.dtype, use_scale=False, name=name)


class _Critic(nn.Module):
    """Its second scale reads the first one's pooled tokens, beside patches twice as large."""

    width: int
    depth: int
    patch: int
    fields: Any

    @nn.compact
    def __call__(self, images: Array) -> Array:
        dtype, narrow = self.fields["dtype"], self.width * 3 // 4
        edge = [(0, 0), *((0, -side % (2 * self.patch)) for side in images.shape[1:3]), (0, 0)]
        x = PatchEmbedding(narrow, self.patch, dtype, name="fine_patches")(images)
        x = _staged(x, self.depth, self.fields, Block, "fine")
        coarse = PatchEmbedding(self.width - narrow, 2 * self.patch, dtype, name="coarse_patches")
        x = jnp.concatenate([halve(x), coarse(jnp.pad(images, edge, "edge"))], -1)
        x = as_tokens(_staged(x, self.depth, self.fields, Block, "coarse"))
        x = prepend(self.param("class_token", nn.initializers.normal(0.02), (1, self.width)), x)
        x = Encoder(1, self.fields, name="top")(x, leading=1)[:, 0]
        return Linear(1, dtype=jnp.float32, name="score")(nn.LayerNorm(name="norm")(x))


def _staged(x: Array, depth: int, fields: Any, kind: type[Block], name: str) -> Array:
    """Positions and blocks, on a grid [N, h, w, D]."""
    size = x.shape[1:3]
    places = LearnedPositions(x.shape[-1], init_std=0.3, name=f"{name}_positions")(size)
    fields = {**fields, "size": size} if kind is _GridBlock else fields
    return as_grid(
        Encoder(depth, fields, kind=kind, name=name)(as_tokens(x) + places.astype(x.dtype)), size
    )


register_family("transgan", {"transgan": TransGan})
