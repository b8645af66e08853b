"""A batch's gradient: in parts, so that it fits in memory, and for SAM in groups."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.runtime import meshes
from vit_jax.training.metrics import Mean
from vit_jax.training.optim.sam import uphill

Params = dict[str, jax.Array]  # The trainable parameters, flat.


class Sums(NamedTuple):
    """Over some rows: the gradient of their summed loss, their means, and the model's state."""

    grads: Params
    means: dict[str, Mean]
    collections: Variables


# (parameters, the other collections, rows, key) -> their sums.
Gradient = Callable[[Params, Variables, Batch, jax.Array], Sums]


def in_parts(gradient: Gradient, parts: int) -> Gradient:
    """Each part sees the collections as the part before left them."""

    def accumulated(params: Params, collections: Variables, batch: Batch, key: jax.Array) -> Sums:
        keys = jax.random.split(key, parts)
        return _in_turn(gradient, params, collections, as_parts(batch, parts), keys)

    return accumulated if parts > 1 else gradient


def as_parts(rows: Any, parts: int) -> Any:
    """[N, ...] -> [parts, N / parts, ...]. Rows are dealt out in turn, so none changes device."""
    return jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), rows)


def sharpness_aware(gradient: Gradient, rho: float) -> Gradient:
    """Both passes draw the same dropout. The means and the collections are those of the first."""

    def twice(params: Params, *others: Any) -> Sums:
        first = gradient(params, *others)
        return first._replace(grads=gradient(uphill(params, first.grads, rho), *others).grads)

    return twice


def sam_in_groups(gradient: Gradient, rho: float, groups: int, parts: int, mesh: Mesh) -> Gradient:
    """Each of `groups` runs of rows takes its own step uphill. Several must update no collection.

    A group's rows and keys do not depend on the mesh, which only decides how many groups run side
    by side. No device works on two at once, so none holds the weights more than twice.
    """
    rounds = math.gcd(groups, parts)  # Taking groups in turn does so much of the accumulation.
    of_group = sharpness_aware(in_parts(gradient, parts // rounds), rho)
    if groups == 1:
        return of_group
    lanes = 1 if mesh.shape["fsdp"] > 1 else math.gcd(groups // rounds, mesh.shape["data"])
    axis = "data" if lanes == mesh.shape["data"] else None

    def side_by_side(params: Params, collections: Variables, rows: Batch, keys: jax.Array) -> Sums:
        if lanes == 1:
            return of_group(params, collections, rows, keys[0])
        rows = jax.tree.map(lambda x: x.reshape(lanes, -1, *x.shape[1:]), rows)
        each = jax.vmap(lambda *own: of_group(params, collections, *own)[:2], spmd_axis_name=axis)(
            rows, keys
        )
        grads, means = jax.tree.map(lambda x: x.sum(0), each)
        return Sums(grads, means, collections)

    def by_turn(x: jax.Array) -> jax.Array:
        """[N, ...] -> [turns, N / turns, ...]. Each lane keeps a run of the rows."""
        turns, rest = groups // lanes, x.shape[1:]
        return x.reshape(lanes, turns, -1, *rest).swapaxes(0, 1).reshape(turns, -1, *rest)

    def spread(x: jax.Array) -> jax.Array:
        axes = None if x.shape[1] % meshes.batch_shards(mesh) else meshes.BATCH_AXES
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(None, axes)))

    def grouped(params: Params, collections: Variables, batch: Batch, key: jax.Array) -> Sums:
        rows = jax.tree.map(lambda x: spread(by_turn(x)), batch)
        keys = by_turn(jax.random.split(key, groups))
        return _in_turn(side_by_side, params, collections, rows, keys)

    return grouped


def _in_turn(
    gradient: Gradient, params: Params, collections: Variables, rows: Batch, keys: jax.Array
) -> Sums:
    """Adds up along the first axis of `rows` and `keys`."""

    def add(carry: Any, turn: Any) -> tuple[Any, dict[str, Mean]]:
        total, collections = carry
        sums = gradient(params, collections, *turn)
        return (optax.tree.add(total, sums.grads), sums.collections), sums.means

    start = optax.tree.zeros_like(params), collections
    (grads, collections), means = jax.lax.scan(add, start, (rows, keys))
    return Sums(grads, jax.tree.map(lambda x: x.sum(0), means), collections)
