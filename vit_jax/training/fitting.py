"""Fits a task to the devices: the mesh, the parts of a batch, and the step for both."""

import dataclasses

import jax

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.core.trees import named_leaves
from vit_jax.data.loader import Batch
from vit_jax.runtime import hardware, hosts, meshes
from vit_jax.training.config import derive_schedule, set_unset
from vit_jax.training.sharding import bytes_per_device, state_shardings
from vit_jax.training.step import Stepper
from vit_jax.training.task import Task

# Shares of a device's memory: to plan with, the rest being for the compiler's own buffers; and
# for the weights and the optimizer's state.
_USABLE, _FOR_STATE = 0.6, 0.125
_LARGE_ARRAY = 2**20


@dataclasses.dataclass(frozen=True)
class Fitted:
    """`batch` has the shapes and types of the largest global batch."""

    stepper: Stepper
    batch: Batch


def fit(task: Task) -> Fitted:
    """Derives the config's last unset fields. `train` and `plan` both get their step from here."""
    config = task.config
    derive_schedule(config)
    stepper = Stepper(task, meshes.create_mesh(config.mesh.fsdp or 1, config.mesh.model))
    if config.mesh.fsdp is None:
        config.mesh.fsdp = choose_fsdp(stepper)
        if config.mesh.fsdp > 1:
            stepper = Stepper(task, meshes.create_mesh(config.mesh.fsdp, config.mesh.model))
    _warn_of_whole_arrays(stepper)
    shards = meshes.batch_shards(stepper.mesh)
    parts = shards * (config.accum_steps or 1)
    if config.batch % parts:
        raise UserError(
            f"batch ({config.batch}) must be a multiple of {parts}: {shards} device(s) x "
            f"accum_steps ({config.accum_steps or 1}). "
            f"Try --config.batch={-(-config.batch // parts) * parts}."
        )
    local = hosts.everywhere(task.largest_batch)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (config.batch, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)
        ),
        local,
    )
    if config.accum_steps is None:
        config.accum_steps = choose_accumulation(stepper, batch)
    set_unset(config, batch_eval=config.batch // config.accum_steps)
    return Fitted(stepper, batch)


def choose_fsdp(stepper: Stepper, share: float = _FOR_STATE) -> int:
    """The least that leaves the state `share` of a device's memory, or else the best there is."""
    model, state, sizes = stepper.config.mesh.model, stepper.abstract_state, {}
    for fsdp in divisors(meshes.batch_shards(stepper.mesh)):
        shardings = state_shardings(state, meshes.create_mesh(fsdp, model), stepper.roles)
        sizes[fsdp] = bytes_per_device(state, shardings)
        if sizes[fsdp] <= share * _least_memory():
            break
    return min(sizes, key=sizes.__getitem__)


def choose_accumulation(stepper: Stepper, batch: Batch) -> int:
    """The fewest parts whose estimated memory fits."""
    shards = meshes.batch_shards(stepper.mesh)
    activations = stepper.activation_bytes(batch) // shards
    # The state counts twice, for the gradient and its running sum; with SAM's copies, thrice.
    room = _USABLE * _least_memory() - (3 if stepper.config.sam.rho else 2) * stepper.state_bytes
    choices = divisors(stepper.config.batch // shards)
    return next((parts for parts in choices if activations / parts <= room), choices[-1])


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _least_memory() -> int:
    return min(hosts.gather(hardware.device_memory()))  # All hosts must derive the same.


def _warn_of_whole_arrays(stepper: Stepper) -> None:
    fsdp = stepper.mesh.shape["fsdp"]
    leaves = named_leaves(stepper.abstract_state.model_variables())
    large = {name: leaf for name, leaf in leaves.items() if leaf.size >= _LARGE_ARRAY}
    whole = [name for name, leaf in large.items() if "fsdp" not in leaf.sharding.spec]
    if fsdp > 1 and whole:
        log.warning(
            f"mesh.fsdp ({fsdp}) divides no axis of {a_few(whole, 2)}, which so stay whole. "
            "A smaller mesh.fsdp may need less memory."
        )
