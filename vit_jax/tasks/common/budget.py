"""The batch and the length of a run on large examples, if its recipe leaves them open."""

import math
from collections.abc import Callable

from ml_collections import ConfigDict

from vit_jax.core.log import log
from vit_jax.core.machine import usable_cores
from vit_jax.runtime import hardware
from vit_jax.training.config import set_unset

# Multiply-adds to spend for each core: about 20 minutes at 45 GFLOP/s a core. A constant and not a
# timing, so that the same command gives the same run.
CPU_MACS_PER_CORE = 27e12


def derive_small_batches(
    config: ConfigDict, unit: str, usual: int, on_cpu: Callable[[int], int], scale: int = 1
) -> None:
    """It trains on `usual` examples, or on a CPU on what `on_cpu` gives for the count of cores.

    `scale` is a factor on the batch.
    """
    devices, is_cpu = len(hardware.devices()), hardware.platform() == "cpu"
    set_unset(config, batch=math.ceil(scale * (4 if is_cpu else 16) / devices) * devices)
    if config.total_steps is not None or config.epochs is not None:
        return
    examples = on_cpu(usable_cores()) if is_cpu else usual
    if is_cpu:
        log.info(
            f"To suit a CPU, the run is kept to {examples:,} {unit}. Set --config.epochs for more."
        )
    config.total_steps = max(math.ceil(examples / config.batch), 1)
