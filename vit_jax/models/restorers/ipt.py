"""IPT (Chen et al., 2021): one Transformer between a head and a tail for each kind of damage."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count, Rate, Several
from vit_jax.data.restoration.damage import Job
from vit_jax.layers.block import Visibility
from vit_jax.layers.convolution import plain_conv, residual_convs
from vit_jax.layers.embeddings import LearnedPositions, as_grid, as_tokens, check_patches
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.resize import bicubic_maps, to_depth, to_space
from vit_jax.models.common.model import Model, Options, check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.weights.adapt import Adaptation


class Ipt(Model):
    """Damaged tiles [N, H, W, C] -> mended ones, which a job such as "x2" also enlarges.

    Attributes:
      jobs: what it mends, such as "x3", "noise30" or "rain".
      features: of the heads and the tails. A token holds those of `patch_size` squared pixels.
      head_kernel: the size of the convolutions in a head's two residual units.
    """

    takes = ("image",)
    gives = "restored images"
    class_layers = ()
    usual_shape = (48, 48, 3)
    small_options: ClassVar[Options] = dict(
        features=24,
        patch_size=2,
        head_kernel=3,
        encoder_depth=1,
        decoder_depth=1,
        heads=2,
        mlp_dim=96,
    )

    jobs: Several[str] = ("x2",)
    features: Count = 64
    patch_size: Count = 3
    head_kernel: Count = 5
    encoder_depth: Count = 12
    decoder_depth: Count = 12
    heads: Count = 12
    mlp_dim: Count = 2304
    dropout: Rate = 0.0
    remat: bool = False

    def __call__(self, images: Array, train: bool = False, job: str | None = None) -> Array:
        job = job or self.jobs[0]
        jobs = self.jobs if self.is_initializing() else [job]
        return self.restore(dict.fromkeys(jobs, images), train)[0][job]

    @nn.compact
    def restore(
        self, tiles: Mapping[str, Array], train: bool = False
    ) -> tuple[dict[str, Array], Array]:
        """Each job has as many tiles. It also gives the body's tokens [N * J, T, D]."""
        heads = [
            _Head(self.features, self.head_kernel, name=f"head_{job}")(x.astype(self.dtype))
            for job, x in tiles.items()
        ]
        check_patches(maps := jnp.stack(heads, 1), self.patch_size)
        grid = to_depth(maps.reshape(-1, *maps.shape[2:]), self.patch_size)
        size, width = grid.shape[1:3], grid.shape[3]
        fields: Any = dict(
            heads=self.heads, mlp_dim=self.mlp_dim, dropout=self.dropout, dtype=self.dtype
        )
        fields |= dict(activation="relu", qkv_bias=False, init_std=0.02)

        def stack(name: str, depth: int, x: Array, seen: Visibility) -> Array:
            return Encoder(depth, fields, remat=self.remat, name=name)(x, seen, train=train)

        places = LearnedPositions(width, init_std=0.5, name="positions")(size)
        x = stack("encoder", self.encoder_depth, as_tokens(grid), Visibility(positions=places))
        tables = [
            LearnedPositions(width, init_std=0.5, name=f"{job}_positions")(size) for job in tiles
        ]
        queries = jnp.tile(jnp.stack(tables), (maps.shape[0], 1, 1))
        x = stack(
            "decoder",
            self.decoder_depth,
            x,
            Visibility(None, x, positions=queries, context_positions=places),
        )
        maps += to_space(as_grid(x, size), self.patch_size).reshape(maps.shape)
        tails = {job: _Tail(Job.named(job).scale, name=f"tail_{job}") for job in tiles}
        return {job: tails[job](maps[:, n], tiles[job]) for n, job in enumerate(tiles)}, x

    def adapt(self, fit: Adaptation) -> None:
        fit.allow("head_*", "tail_*", "*_positions")

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.heads, self.features * self.patch_size**2)
        for job in self.jobs:
            Job.named(job)


class _Head(nn.Module):
    features: int
    kernel: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        return residual_convs(plain_conv(images, self.features, "first"), 2, "unit", self.kernel)


class _Tail(nn.Module):
    """It adds to the bicubic enlargement, so that a new model starts at that one's score."""

    scale: int

    @nn.compact
    def __call__(self, x: Array, images: Array) -> Array:
        for n, factor in enumerate({1: [], 4: [2, 2], 8: [2, 2, 2]}.get(self.scale, [self.scale])):
            x = to_space(plain_conv(x, factor**2 * x.shape[-1], f"enlarge_{n}"), factor)
        return bicubic_maps(images, x.shape[1:3]) + plain_conv(
            x, images.shape[-1], "last", gain=0.01
        )


register_family("ipt", {"ipt": Ipt})
