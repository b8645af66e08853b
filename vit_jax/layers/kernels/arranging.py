"""Brings attention into the form that a kernel takes: four axes, and one device's share of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from vit_jax.layers.kernels.derivatives import with_every_derivative
from vit_jax.layers.kernels.plain import Inputs, Kernel, Limits
from vit_jax.runtime import hardware, internals, meshes


def in_four_axes(inputs: Inputs, limits: Limits) -> tuple[Inputs, Limits, Callable[[Array], Array]]:
    """Tokens as [N, T, heads, d], the rest for scores [N, heads, Q, K], and the output's way back.

    Further batch axes join the first. Those along which a bias differs, as it does for Swin's
    windows, join the heads, so that all examples still share one bias.
    """
    *batch, queries, heads, width = inputs.query.shape
    rank = len(batch) + 3
    bias, limits = jax.tree.map(lambda x: jnp.array(x, ndmin=rank), (inputs.bias, limits))
    varying = [n for n in range(1, len(batch)) if bias is not None and bias.shape[n] > 1]
    groups = [n for n in range(len(batch)) if n not in varying], [len(batch), *varying]
    order, sizes = [*groups[0], *groups[1], rank - 2, rank - 1], (*batch, heads)

    def fold(x: Array) -> Array:
        """[..., heads, A, B] -> [N, heads, A, B]. A group of axes that is all ones stays one."""
        shape = list(x.shape)
        for group in groups:
            if any(x.shape[n] > 1 for n in group):
                shape = [sizes[n] if n in group else size for n, size in enumerate(shape)]
        folded = (math.prod(shape[n] for n in group) for group in groups)
        return jnp.broadcast_to(x, shape).transpose(order).reshape(*folded, *shape[-2:])

    def unfold(output: Array) -> Array:
        output = output.swapaxes(1, 2).reshape(*(sizes[n] for n in order[:-2]), queries, width)
        return output.transpose([order.index(n) for n in range(rank)]).swapaxes(-2, -3)

    if len(batch) == 1:
        return inputs._replace(bias=bias), limits, lambda output: output
    query, key, value = (fold(x.swapaxes(-2, -3)).swapaxes(1, 2) for x in inputs[:3])
    bias, limits = jax.tree.map(fold, (bias, limits))
    return Inputs(query, key, value, bias), limits, unfold


def sees_one_device() -> bool:
    """Whether `run` gives a kernel local arrays. A user's own jit may shard them unseen."""
    mesh = jax.sharding.get_abstract_mesh()
    is_manual = not mesh.empty and mesh.are_all_axes_manual
    return mesh.auto_axes == meshes.AXES or is_manual or len(hardware.devices()) == 1


@functools.partial(jax.jit, static_argnums=0)  # So that all blocks of a model share one trace.
def run(kernel: Kernel, inputs: Inputs, limits: Limits) -> Array:
    """On the trainer's mesh, each device takes its examples and heads."""
    local = functools.partial(with_every_derivative, kernel)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes != meshes.AXES or mesh.size == 1:
        return local(inputs, limits)

    def dividing(size: int, names: tuple[str, ...]) -> tuple[str, ...] | None:
        # An enclosing vmap, such as that over SAM's groups, may have taken an axis.
        free = tuple(name for name in names if name not in internals.vmapped_mesh_axes())
        return free if free and size % math.prod(mesh.shape[name] for name in free) == 0 else None

    examples = dividing(inputs.query.shape[0], meshes.BATCH_AXES)
    heads = dividing(inputs.query.shape[2], ("model",))

    def like_scores(x: Array) -> PartitionSpec:
        return PartitionSpec(
            examples if x.shape[0] > 1 else None, heads if x.shape[1] > 1 else None
        )

    tokens: Any = PartitionSpec(examples, None, heads)
    of_bias, of_limits = jax.tree.map(like_scores, (inputs.bias, limits))
    specs = Inputs(tokens, tokens, tokens, of_bias), of_limits
    return jax.shard_map(local, in_specs=specs, out_specs=tokens, check_vma=False)(inputs, limits)
