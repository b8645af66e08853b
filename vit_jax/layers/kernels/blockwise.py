"""Attention for a block of queries at a time, so that its memory is linear in the tokens.

The gradient computes each block's weights again, from the log of their sum (Dao et al., 2022).
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.kernels.plain import Inputs, Limits

_CACHED_SCORES = 1_100_000  # Fewer leave the cores idle, and more fall out of the cache.
_FEWEST_ROWS = 128  # With fewer, the products wait for the keys.
_LOWEST = jnp.finfo(jnp.float32).min

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Grid(NamedTuple):
    """The sizes (examples, heads, queries) of the whole, and of a block."""

    whole: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(-(-a // b) for a, b in zip(self.whole, self.block, strict=True))


def for_cache(inputs: Inputs, limits: Limits) -> Array:
    """In blocks that stay in a processor's cache."""
    examples, queries, heads, _ = inputs.query.shape
    keys = inputs.key.shape[1]
    rows = _even_part(queries, max(_CACHED_SCORES // keys, _FEWEST_ROWS))
    room = max(_CACHED_SCORES // (rows * keys), 1)
    together = max(n for n in range(1, min(room, heads) + 1) if heads % n == 0)
    return _attend(Grid((examples, heads, queries), (1, together, rows)), inputs, limits)


def for_accelerator(inputs: Inputs, limits: Limits) -> Array:
    """All examples and heads at once, which keeps it busy, and lets the compiler shard them."""
    examples, queries, heads, _ = inputs.query.shape
    rows = _even_part(queries, _FEWEST_ROWS)
    return _attend(Grid((examples, heads, queries), (examples, heads, rows)), inputs, limits)


def _even_part(whole: int, most: int) -> int:
    return math.ceil(whole / math.ceil(whole / most))


@dataclasses.dataclass
class _Block:
    """Reads and writes one block's part of an array. The last queries overlap those before."""

    grid: Grid
    index: Array

    def __post_init__(self) -> None:
        places = jnp.unravel_index(self.index, self.grid.counts)
        self.example, self.head, self.first_new = (
            place * size for place, size in zip(places, self.grid.block, strict=True)
        )
        self.row = jnp.minimum(self.first_new, self.grid.whole[2] - self.grid.block[2])

    def span(self, x: Array, axes: str) -> tuple[list[Any], list[int]]:
        """The starts and sizes in an array whose `axes` are named as in "nqhd"."""
        starts = dict(n=self.example, h=self.head, q=self.row)
        sizes = dict(zip("nhq", self.grid.block, strict=True))
        spans = [
            (starts[axis], sizes[axis]) if axis in starts and size > 1 else (0, size)
            for axis, size in zip(axes, x.shape, strict=True)
        ]
        return [start for start, _ in spans], [size for _, size in spans]

    def read(self, x: Array, axes: str = "nhqk") -> Array:
        return jax.lax.dynamic_slice(x, *self.span(x, axes))

    def write(self, x: Array, axes: str, part: Array) -> Array:
        return jax.lax.dynamic_update_slice(x, part.astype(x.dtype), self.span(x, axes)[0])

    def inputs(self, inputs: Inputs, limits: Limits) -> tuple[Inputs, Limits]:
        """With the heads before the tokens."""
        query, key, value = (
            self.read(x, axes).swapaxes(1, 2) for x, axes in zip(inputs[:3], _AXES, strict=False)
        )
        bias, limits = jax.tree.map(self.read, (inputs.bias, limits))
        return Inputs(query, key, value, bias), limits


_AXES = ("nqhd", "nkhd", "nkhd", "nhqk")  # Of the fields of `Inputs`.


def _scores(inputs: Inputs, mask: Array | None) -> Array:
    scores = _product("nhqd,nhkd->nhqk", inputs.query, inputs.key)
    scores = scores if inputs.bias is None else scores + inputs.bias
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(grid: Grid, inputs: Inputs, limits: Limits) -> Array:
    return _forward(grid, inputs, limits)[0]


def _forward(grid: Grid, inputs: Inputs, limits: Limits) -> tuple[Array, Any]:
    def one_block(index: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        block = _Block(grid, index)
        own, (mask, noise) = block.inputs(inputs, limits)
        scores = _scores(own, mask)
        highest = jnp.maximum(scores.max(-1, keepdims=True), _LOWEST)
        weights = jnp.exp(scores - highest)
        total = jnp.maximum(weights.sum(-1, keepdims=True), 1)  # It is 0 if a query sees nothing.
        weights = noise.drop(weights) if noise else weights
        output = _product("nhqk,nhkd->nhqd", weights.astype(own.value.dtype), own.value) / total
        return (
            block.write(done[0], "nqhd", output.swapaxes(1, 2)),
            block.write(done[1], "nhqk", highest + jnp.log(total)),
        )

    start = (
        jnp.zeros_like(inputs.query),
        jnp.zeros_like(inputs.query, jnp.float32, (*grid.whole, 1)),
    )
    output, log_totals = jax.lax.fori_loop(0, math.prod(grid.counts), one_block, start)
    return output, (inputs, limits, output, log_totals)


def _backward(grid: Grid, kept: Any, slope: Array) -> tuple[Inputs, None]:
    inputs, limits, output, log_totals = kept
    dtype = slope.dtype

    def one_block(index: Array, sums: Inputs) -> Inputs:
        block = _Block(grid, index)
        own, (mask, noise) = block.inputs(inputs, limits)
        drop = noise.drop if noise else lambda x: x
        is_new = block.row + jnp.arange(grid.block[2]) >= block.first_new
        to_output = jnp.where(is_new[:, None], block.read(slope, "nqhd").swapaxes(1, 2), 0)
        along = (jnp.float32(to_output) * block.read(output, "nqhd").swapaxes(1, 2)).sum(-1)

        weights = jnp.exp(_scores(own, mask) - block.read(log_totals))
        to_weights = drop(_product("nhqd,nhkd->nhqk", to_output, own.value))
        to_scores = weights * (to_weights - along[..., None])

        def over_queries(rows: Array, by_key: Array) -> Array:
            """[n, K, h, d]. It transposes the small matrices, and not the large one."""
            product = _product("nhdq,nhqk->nhdk", rows.swapaxes(2, 3), by_key.astype(dtype))
            return product.transpose(0, 3, 1, 2)

        parts = [
            _product("nhqk,nhkd->nhqd", to_scores.astype(dtype), own.key).swapaxes(1, 2),
            over_queries(own.query, to_scores),
            over_queries(to_output, drop(weights)),
        ]
        if own.bias is not None:
            shared = [axis for axis, size in enumerate(own.bias.shape) if size == 1]
            parts.append(to_scores.sum(shared, keepdims=True))
        added: Any = zip(sums, _AXES, parts, strict=False)
        return Inputs(
            *(block.write(x, axes, block.read(x, axes) + part) for x, axes, part in added)
        )

    start = jax.tree.map(lambda x: jnp.zeros_like(slope, jnp.float32, x.shape), inputs)
    sums = jax.lax.fori_loop(0, math.prod(grid.counts), one_block, start)
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, inputs), None


_attend.defvjp(_forward, _backward)
