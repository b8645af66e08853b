"""A block on the tokens of a clip, which attend within groups: a frame, a place, a row."""

import functools
from collections.abc import Callable

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.block import Block, Visibility
from vit_jax.layers.linear import Linear

# From the grid of tokens to [groups, members]. The axes a, b and c have a length of 2.
GROUPINGS = {
    "space": "n t h w d -> n t (h w) d",
    "time": "n t h w d -> n (h w) t d",
    "width": "n t h w d -> n (t h) w d",
    "height": "n t h w d -> n (t w) h d",
    "local": "n t (b h) (c w) d -> n (b c) (t h w) d",  # A quarter of every frame.
    "global": "n (t a) (h b) (w c) d -> n (a b c) (t h w) d",  # Every second token on each axis.
}


class VideoBlock(Block):
    """On tokens [N, prefix + t * h * w, D], with one attention for each of `groupings` in turn.

    The `main` one has the names of an image block's, and so takes its weights. Class tokens join
    each of its groups and are then averaged; they skip the others.

    Attributes:
      grid: (t, h, w).
      gated: a Dense that starts at zero follows each attention but the main one.
    """

    takes_leading = True

    grid: tuple[int, ...] = ()
    groupings: tuple[str, ...] = ()
    main: str = "space"
    gated: bool = False

    def mixers(self, visibility: Visibility, train: bool) -> dict[str, Callable[[Array], Array]]:
        return {
            self._name(grouping): functools.partial(self._within, grouping, train=train)
            for grouping in self.groupings
        }

    def _name(self, grouping: str) -> str:
        return "attention" if grouping == self.main else f"{grouping}_attention"

    def _within(self, grouping: str, x: Array, train: bool) -> Array:
        groups = _Groups(GROUPINGS[grouping], self.grid)
        prefix = x.shape[1] - groups.tokens
        joined = prefix if grouping == self.main else 0
        members = groups.split(x[:, prefix:])
        if joined:
            copies = jnp.broadcast_to(x[:, None, :joined], (*members.shape[:2], joined, x.shape[2]))
            members = jnp.concatenate([copies, members], 2)

        only_joined = joined and self.leading and grouping == self.groupings[-1]
        queries = members[:, :, :joined] if only_joined else members
        attention = self.new_attention(self._name(grouping))
        y = attention(queries, members, mask=groups.mask(joined), train=train)
        front = y[:, :, :joined].mean(1) if joined else jnp.zeros_like(x[:, :prefix])
        if only_joined:
            return front
        y = y[:, :, joined:]
        if self.gated and grouping != self.main:
            zeros = nn.initializers.zeros
            y = Linear(x.shape[2], kernel_init=zeros, dtype=self.dtype, name=f"{grouping}_gate")(y)
        return jnp.concatenate([front, groups.merge(y)], 1)


class _Groups:
    """Takes tokens [N, t * h * w, D] to [N, groups, members, D] and back. Odd sides are padded."""

    def __init__(self, pattern: str, grid: tuple[int, ...]) -> None:
        self._there, self._back = pattern, " -> ".join(pattern.split(" -> ")[::-1])
        self._grid, self.tokens = grid, int(np.prod(grid))
        self._padding, self._axes = [(0, 0)] * 5, dict[str, int]()
        for axis, (side, whole, half) in enumerate(zip(grid, "thw", "abc", strict=True), 1):
            parts = min(side, 2) if half in pattern else 1
            self._padding[axis] = (0, -side % parts)
            self._axes |= {whole: -(-side // parts)} | ({half: parts} if half in pattern else {})

    def split(self, x: Array) -> Array:
        padded = jnp.pad(x.reshape(x.shape[0], *self._grid, x.shape[2]), self._padding)
        return einops.rearrange(padded, self._there, **self._axes)

    def merge(self, x: Array) -> Array:
        t, h, w = self._grid
        grid = einops.rearrange(x, self._back, **self._axes)[:, :t, :h, :w]
        return grid.reshape(x.shape[0], self.tokens, x.shape[3])

    def mask(self, joined: int) -> Array | None:
        """[groups, 1, 1, joined + members], False for padding; None if there is none."""
        padded = np.pad(np.ones((1, *self._grid, 1), bool), self._padding)
        real = einops.rearrange(padded, self._there, **self._axes)[0, :, :, 0]
        real = np.pad(real, [(0, 0), (joined, 0)], constant_values=True)
        return None if real.all() else jnp.asarray(real[:, None, None])
