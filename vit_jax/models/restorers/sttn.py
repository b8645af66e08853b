"""STTN (Zeng et al., 2020): it fills a video's holes with patches from any of its frames."""

import functools
from typing import Any, ClassVar

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count, Counts
from vit_jax.layers.attention import attend
from vit_jax.layers.block import rematerialised
from vit_jax.layers.convolution import halve, plain_conv
from vit_jax.layers.embeddings import check_patches
from vit_jax.layers.resize import resize_maps
from vit_jax.models.common.criticised import Criticised
from vit_jax.models.common.model import Options, check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.models.restorers.first_guesses import first_guesses

_leaky = functools.partial(nn.leaky_relu, negative_slope=0.2)


class Sttn(Criticised):
    """Frames [N, T, H, W, C] and their `holes` [N, T, H, W, 1] -> whole frames, made anew.

    Attributes:
      splits: for each head, into how many patches it cuts each side of a frame.
      borrowing: it is also shown what other frames have at the hole's place, once they are moved to
        fit. Its patches lie on a fixed grid, and a short run does not learn to make up for that.
    """

    takes = ("video",)
    gives = "filled videos"
    usual_shape = (5, 240, 432, 3)
    small_options: ClassVar[Options] = dict(
        width=48, depth=2, splits=(1, 2, 4), critic_width=8, borrowing=True
    )

    width: Count = 256
    depth: Count = 8
    splits: Counts = (1, 3, 6, 12)
    borrowing: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, frames: Array, holes: Array | None = None, train: bool = False) -> Array:
        check_patches(frames, 8)
        known = jnp.ones_like(frames[..., :1]) if holes is None else 1 - jnp.float32(holes)
        rough, *hints = first_guesses(frames * known, known, borrow=self.borrowing)
        rough, known, *hints = (x.reshape(-1, *x.shape[2:]) for x in (rough, known, *hints))
        x, narrow = (
            jnp.concatenate([rough, 1 - known, *hints], -1).astype(self.dtype),
            self.width // 4,
        )
        for n, (width, stride) in enumerate(
            [(narrow, 2), (narrow, 1), (2 * narrow, 2), (self.width, 1)]
        ):
            x = _leaky(plain_conv(x, width, f"encoder_{n}", gain=2**0.5, stride=stride))
        seen = halve(halve(known)).astype(self.dtype)
        for n in range(self.depth):
            block = rematerialised(_Block, self.remat, ())
            x = block(self.splits, frames.shape[1], name=f"block_{n}")(x, seen)
        for n, width in enumerate([2 * narrow, narrow, narrow]):
            if n != 1:
                x = resize_maps(x, (2 * x.shape[1], 2 * x.shape[2]))
            x = _leaky(plain_conv(x, width, f"decoder_{n}"))
        filled = rough + plain_conv(x, frames.shape[-1], "last", gain=0.1)
        if self.borrowing:
            filled += hints[0] * nn.sigmoid(2 + plain_conv(x, 1, "trust", gain=0.1))
        filled = filled.reshape(frames.shape)
        self.initialise_critic(filled)
        return filled

    @nn.nowrap
    def check(self) -> None:
        check_heads(len(self.splits), self.width)
        check_heads(4, self.width)


def attend_to_patches(
    query: Array, key: Array, value: Array, seen: Array, split: int, frames: int
) -> Array:
    """All are [N * frames, h, w, C]. A patch looks at those of all frames.

    Each cell of the result is a mean over the cells that are `seen`, so that no hole is copied.
    """
    height, width = query.shape[1:3]
    sizes: Any = dict(
        t=frames, rows=split, columns=split, y=-(-height // split), x=-(-width // split)
    )
    maps, tokens = "(n t) (rows y) (columns x) c", "n (t rows columns) 1 (y x c)"

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, -height % split), (0, -width % split), (0, 0)])
        return einops.rearrange(padded, f"{maps} -> {tokens}", **sizes)

    # The kernels need all three alike in width.
    parts = (query, 0 * seen), (key, 0 * seen), (value * seen, seen)
    found = attend(*(cut(jnp.concatenate(each, -1)) for each in parts))
    found = einops.rearrange(found, f"{tokens} -> {maps}", **sizes)[:, :height, :width]
    return found[..., :-1] / (found[..., -1:] + 0.01)


class _Block(nn.Module):
    splits: tuple[int, ...]
    frames: int

    @nn.compact
    def __call__(self, x: Array, seen: Array) -> Array:
        width, names = x.shape[-1], ("query", "key", "value")
        parts = (jnp.split(plain_conv(x, width, name, 1), len(self.splits), -1) for name in names)
        heads = [
            attend_to_patches(q, k, v, seen, split, self.frames)
            for q, k, v, split in zip(*parts, self.splits, strict=True)
        ]
        x += _leaky(plain_conv(jnp.concatenate(heads, -1), width, "out", gain=0.5))
        # A dilated convolution is a plain one on each of the four interleaved grids.
        apart, together = "(n y x) h w c", "n (h y) (w x) c"
        y = plain_conv(einops.rearrange(x, f"{together} -> {apart}", y=2, x=2), width, "dilated")
        y = _leaky(einops.rearrange(y, f"{apart} -> {together}", y=2, x=2))
        return x + _leaky(plain_conv(y, width, "plain", gain=0.5))


register_family("sttn", {"sttn": Sttn})
