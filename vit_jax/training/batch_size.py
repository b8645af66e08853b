"""Fits the global batch to the devices."""

import math

import jax

from vit_jax.errors import UserError
from vit_jax.machine import usable_memory
from vit_jax.training.config import set_unset
from vit_jax.training.sharding import batch_shards
from vit_jax.training.step import Stepper

# The share of a device's memory to plan with; the rest is for the compiler's own buffers.
_USABLE = 0.6


def fit_batch(stepper: Stepper) -> None:
    """Checks that the batch divides, and derives `accum_steps` and `batch_eval` where unset."""
    config, shards = stepper.config, batch_shards(stepper.mesh)
    parts = shards * (config.accum_steps or 1)
    if config.batch % parts:
        raise UserError(
            f"batch ({config.batch}) must be a multiple of {parts}: {shards} device(s) x "
            f"accum_steps ({config.accum_steps or 1}). "
            f"Try --config.batch={-(-config.batch // parts) * parts}."
        )
    # Also shows a fault in the data before the workdir is written.
    largest = stepper.task.largest_batch()
    if config.accum_steps is None:
        activations = stepper.activation_bytes(largest) * jax.process_count() // shards
        state = sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(stepper.abstract_state)
        )
        # The state counts twice, for the gradient and its running sum.
        room = _USABLE * device_memory() - 2 * state
        rows = config.batch // shards
        fitting = (n for n in range(1, rows) if rows % n == 0 and activations / n <= room)
        config.accum_steps = next(fitting, rows)
    set_unset(config, batch_eval=config.batch // config.accum_steps)


def device_memory() -> int:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return usable_memory() // jax.local_device_count()
