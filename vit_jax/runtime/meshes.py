"""The (data, fsdp, model) mesh, and where a batch lies on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from vit_jax.core.errors import UserError
from vit_jax.runtime import hardware

BATCH_AXES = ("data", "fsdp")
AXES = (*BATCH_AXES, "model")


def create_mesh(fsdp: int = 1, model: int = 1) -> Mesh:
    """The data axis takes the remaining devices. One device is the 1x1x1 mesh."""
    devices = hardware.devices()
    if len(devices) % (fsdp * model):
        product = f"mesh.fsdp x mesh.model = {fsdp} x {model}"
        raise UserError(f"{product} does not divide the {len(devices)} device(s).")
    shape = (len(devices) // (fsdp * model), fsdp, model)
    types = (AxisType.Auto,) * 3
    if isinstance(devices[0], hardware.Imagined):
        return cast(Mesh, AbstractMesh(shape, AXES, axis_types=types))  # Enough to trace a step.
    # Unlike `jax.make_mesh`, this may split a ring of the slice between two axes.
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=types)


def describe(mesh: Mesh) -> str:
    return " x ".join(f"{size} {axis}" for axis, size in mesh.shape.items())


def batch_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def even_batch(rows: int, mesh: Mesh) -> int:
    """At least `rows`, and as many on each device."""
    return -(-rows // batch_shards(mesh)) * batch_shards(mesh)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def host_rows(batch: int) -> Sequence[int]:
    """The rows of a global batch that this host's devices hold, on the mesh that is set.

    On a TPU slice they are seldom one run of rows, and hosts along the model axis share theirs.
    """
    if jax.process_count() == 1 or jax.sharding.get_abstract_mesh().empty:
        return range(batch)
    places = batch_sharding(jax.sharding.get_mesh()).addressable_devices_indices_map((batch,))
    return sorted({row for place in places.values() if place for row in range(batch)[place[0]]})


def shard_batch(batch: Mapping[str, Any], mesh: Mesh) -> dict[str, jax.Array]:
    """The rows of `host_rows` -> the global batch on the devices."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), batch)


def place(tree: Any, sharding: Sharding) -> Any:
    """Arrays that every host has -> global ones. No device gets more than its shard."""
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    # `device_put` would first gather the whole of each array, to compare the hosts' copies.
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__), tree
    )


def keep_rows_in_place(x: jax.Array) -> jax.Array:
    """Under FSDP, makes the compiler move the weights to activations [N, ...], not the reverse."""
    return pin(x, BATCH_AXES)


def pin(x: jax.Array, *splits: tuple[str, ...]) -> jax.Array:
    """Splits the first axes of `x` over those of the mesh, if they divide.

    Does nothing without FSDP, under any other mesh than the trainer's, or under none.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes != AXES or mesh.shape["fsdp"] == 1:
        return x
    parts = (math.prod(mesh.shape[axis] for axis in axes) for axes in splits)
    if any(size % count for size, count in zip(x.shape, parts, strict=False)):
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*splits))
