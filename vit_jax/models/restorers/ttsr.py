"""TTSR (Yang et al., 2020): it enlarges a photo with textures that it finds in a sharp one."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Counts
from vit_jax.layers.convolution import plain_conv, residual_convs
from vit_jax.layers.directions import unit
from vit_jax.layers.embeddings import as_tokens
from vit_jax.layers.kernels.convolving import shifts
from vit_jax.layers.resize import bicubic_maps, to_depth, to_space
from vit_jax.models.common.criticised import Criticised
from vit_jax.models.common.model import Options
from vit_jax.models.common.registry import register_family


class Ttsr(Criticised):
    """Small tiles [N, h, w, C] and sharp references [N, H, W, C] -> tiles `scale` times as large.

    Attributes:
      reference_margin: a reference shows so many more of the small photo's pixels on each side.
      texture_width: of the extractor's finest map. Each coarser one is twice as wide.
      depths: the residual units before any texture, and then at each size.
    """

    takes = ("image",)
    gives = "textured images"
    usual_shape = (40, 40, 3)
    spectral_critic = False  # It has a gradient penalty.
    small_options: ClassVar[Options] = dict(
        features=16, texture_width=8, depths=(1, 1, 1, 1), reference_margin=4, critic_width=16
    )

    scale: Count = 4
    reference_margin: Count = 8
    features: Count = 64
    texture_width: Count = 64
    depths: Counts = (16, 16, 8, 4)

    def __call__(self, images: Array, reference: Array | None = None, train: bool = False) -> Array:
        """Without a reference, it finds its textures in the blurred image itself."""
        return self.enlarge(images, reference, train)[0]

    @nn.compact
    def enlarge(
        self, images: Array, reference: Array | None, train: bool = False
    ) -> tuple[Array, list[Array]]:
        """And the textures that it took, from the coarsest to the finest."""
        blurred = bicubic_maps(images, (self.scale * images.shape[1], self.scale * images.shape[2]))
        reference = blurred if reference is None else reference
        size = reference.shape[1:3]
        alike = bicubic_maps(bicubic_maps(reference, tuple(x // self.scale for x in size)), size)
        extract = _Extractor(self.texture_width, self.scale.bit_length(), name="extractor")
        queries, keys, values = (extract(x.astype(self.dtype)) for x in (blurred, alike, reference))
        places, gate = most_alike(queries[0], keys[0])
        textures = [transfer(x, places, 2**n) for n, x in enumerate(values)]

        first = nn.relu(plain_conv(images.astype(self.dtype), self.features, "first"))
        maps = [
            first
            + plain_conv(residual_convs(first, self.depths[0], "unit"), self.features, "shallow")
        ]
        for n, texture in enumerate(textures):
            if n:
                maps.append(
                    nn.relu(to_space(plain_conv(maps[-1], 4 * self.features, f"enlarge_{n}"), 2))
                )
            taken = plain_conv(jnp.concatenate([maps[-1], texture], -1), self.features, f"take_{n}")
            maps[-1] += taken * bicubic_maps(gate, texture.shape[1:3])
            depth = self.depths[min(n + 1, len(self.depths) - 1)]
            maps = _Stage(depth, name=f"stage_{n}")(maps)
        merged = _merged(maps, len(maps) - 1, "merge")
        enlarged = blurred + plain_conv(merged, images.shape[-1], "last", gain=0.01)
        self.initialise_critic(enlarged)
        return enlarged, textures

    @nn.compact
    def textures(self, images: Array) -> list[Array]:
        extract = _Extractor(self.texture_width, self.scale.bit_length(), name="extractor")
        return extract(images.astype(self.dtype))

    @nn.nowrap
    def check(self) -> None:
        if self.scale not in (2, 4):
            raise UserError(f"TTSR enlarges 2 or 4 times, not {self.scale}.")


def most_alike(queries: Array, keys: Array) -> tuple[Array, Array]:
    """For each 3x3 patch: the row and column [N, h, w, 2] of its best key, and their cosine."""

    def patches(maps: Array) -> Array:
        x = as_tokens(jnp.float32(jnp.concatenate(shifts(maps, 3, 1, ((1, 1), (1, 1))), -1)))
        return unit(x)

    own, other = patches(queries), patches(keys)
    best = jnp.einsum("nqc,nkc->nqk", own, other).argmax(-1)
    # Again for the winners alone, whose gradient is far cheaper than that of all pairs.
    cosine = (own * jnp.take_along_axis(other, best[..., None], 1)).sum(-1)
    places = jnp.stack(jnp.divmod(best, keys.shape[2]), -1)
    return places.reshape(*queries.shape[:3], 2), cosine.reshape(*queries.shape[:3], 1).astype(
        queries.dtype
    )


def transfer(values: Array, places: Array, factor: int) -> Array:
    """Overlays the 3x3 cells about each of `places`. A cell is `factor` pixels wide."""
    edge = [(0, 0), (1, 1), (1, 1), (0, 0)]
    cells = jnp.pad(to_depth(values, factor), edge)
    neighbours = shifts(places + 1, 3, 1, ((1, 1), (1, 1)))  # Beyond the edge they are 0.
    total = jnp.zeros((), values.dtype)
    for there, step in zip(neighbours, np.ndindex(3, 3), strict=True):
        at = jnp.where(there > 0, there + 1 - np.array(step), 0)
        total += jax.vmap(lambda own, at: own[at[..., 0], at[..., 1]])(cells, at)
    return to_space(total / 9, factor)


class _Extractor(nn.Module):
    """The layers with which VGG-19 begins. It gives the coarsest map first."""

    width: int
    levels: int

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        maps = []
        for n in range(self.levels):
            if n:
                x = nn.relu(plain_conv(x, x.shape[-1], f"before_{n}", gain=2**0.5))
                x = (
                    to_depth(x, 2)
                    .reshape(x.shape[0], x.shape[1] // 2, x.shape[2] // 2, 4, -1)
                    .max(3)
                )
            maps.append(x := nn.relu(plain_conv(x, self.width * 2**n, f"level_{n}", gain=2**0.5)))
        return maps[::-1]


class _Stage(nn.Module):
    """The maps of all sizes so far meet, and each goes through `depth` residual units."""

    depth: int

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        outputs = []
        for n, x in enumerate(maps):
            y = residual_convs(
                _merged(maps, n, f"merge_{n}") if maps[1:] else x, self.depth, f"unit_{n}"
            )
            outputs.append(x + plain_conv(y, x.shape[-1], f"last_{n}", gain=0.3))
        return outputs


def _merged(maps: Sequence[Array], level: int, name: str) -> Array:
    """At the size of that one among `maps`."""
    size, width, parts = maps[level].shape[1:3], maps[level].shape[-1], []
    for n, x in enumerate(maps):
        if n < level:
            x = bicubic_maps(nn.relu(plain_conv(x, width, f"{name}_up_{n}", 1)), size)
        for step in range(n - level):
            x = nn.relu(plain_conv(x, width, f"{name}_down_{n}_{step}", stride=2))
        parts.append(x)
    return nn.relu(plain_conv(jnp.concatenate(parts, -1), width, name))


register_family("ttsr", {"ttsr": Ttsr})
