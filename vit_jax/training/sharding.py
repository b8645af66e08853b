"""The (data, fsdp, model) mesh, and where batches and state lie on it."""

import re
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from vit_jax.data.loader import Batch
from vit_jax.errors import UserError
from vit_jax.trees import path_name

BATCH_AXES = ("data", "fsdp")

# Which axis of an array the mesh's "model" axis splits: the heads, and the MLP's hidden units.
_MODEL_RULES = {
    r"(query|key|value)/kernel$": 1,
    r"mlp/up/kernel$": 1,
    r"(attention/out|mlp/down)/kernel$": 0,
}


def create_mesh(fsdp: int = 1, model: int = 1) -> Mesh:
    """The data axis takes the remaining devices. One device is the 1x1x1 mesh."""
    devices = jax.device_count()
    if devices % (fsdp * model):
        raise UserError(
            f"mesh.fsdp x mesh.model = {fsdp} x {model} does not divide the {devices} device(s)."
        )
    shape = (devices // (fsdp * model), fsdp, model)
    return jax.make_mesh(shape, (*BATCH_AXES, "model"), axis_types=(AxisType.Auto,) * 3)


def batch_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def shard_batch(batch: Batch, mesh: Mesh) -> Batch:
    """This host's share -> the global batch on the devices."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), batch)


def state_shardings(state: Any, mesh: Mesh) -> Any:
    """A sharding for every leaf. Optimizer state ends in its parameter's name, so it follows it."""

    def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        spec: list[str | None] = [None] * leaf.ndim
        for pattern, axis in _MODEL_RULES.items():
            if re.search(pattern, path_name(path)) and _splits(leaf.shape[axis], mesh, "model"):
                spec[axis] = "model"
        free = [
            axis
            for axis, size in enumerate(leaf.shape)
            if spec[axis] is None and _splits(size, mesh, "fsdp")
        ]
        if free and leaf.ndim > 1:
            spec[max(free, key=lambda axis: leaf.shape[axis])] = "fsdp"
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(sharding, state)


def _splits(size: int, mesh: Mesh, axis: str) -> bool:
    return mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0
