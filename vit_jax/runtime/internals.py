"""The one file that uses jax's private modules, so that a new jax can break only this one."""

from typing import Any

from jax._src import core, distributed, hardware_utils, lib, tree_util, xla_bridge


def is_tracing() -> bool:
    return not core.trace_state_clean()


def vmapped_mesh_axes() -> Any:
    """The mesh's axes that a surrounding `vmap` has taken with `spmd_axis_name`."""
    return core.get_axis_env().spmd_axis_names


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def coordination_client() -> Any:
    return distributed.global_state.client


def count_tpu_chips() -> int:
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def has_nvidia_gpu() -> bool:
    return hardware_utils.has_visible_nvidia_gpu()


def cudnn_version() -> int:
    versions: Any = lib.cuda_versions
    return versions.cudnn_get_version()


class _NodeTypes:
    def __contains__(self, kind: type) -> bool:
        return tree_util.default_registry.is_node(kind)


def let_nnx_import() -> None:
    """flax 0.12.12 asks for a table of the types of trees, which jax 0.12.2 no longer has."""
    vars(tree_util).setdefault("_registry", _NodeTypes())
