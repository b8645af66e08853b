"""Chooses the way to compute an attention, by the device and the shapes, and says which it is."""

import functools
import logging

import jax
from jax import Array

from vit_jax.core.log import log
from vit_jax.layers.kernels import arranging, blockwise, checking, cudnn, short, splash
from vit_jax.layers.kernels.plain import Inputs, Kernel, Limits, plain
from vit_jax.runtime import hardware

# Within `with plain_only(True)` every product is in the trace, where it can be counted.
plain_only = jax.make_user_context(False)

_FEWEST_QUERIES = 16  # Below that, the scores are no larger than the keys.
_LONG = dict(cpu=384, gpu=512, tpu=1024)  # The tokens from which the scores are not kept.
NAMES: dict[Kernel, str] = {
    cudnn.attend: "cuDNN's fused kernel",
    splash.attend: "the Pallas kernel",
    blockwise.for_cache: "the blockwise form",
    blockwise.for_accelerator: "the blockwise form",
}
TRIAL_TOKENS: dict[Kernel, int] = {cudnn.attend: 96, splash.attend: 1000}


def compute(inputs: Inputs, limits: Limits, lean: bool) -> Array:
    """What `plain` gives."""
    queries, platform = inputs.query.shape[-3], hardware.platform()
    if isinstance(queries, int) and queries < _FEWEST_QUERIES:
        return plain(inputs, limits)
    # An export has symbolic sizes, and must run on any device.
    is_fixed = all(isinstance(size, int) for size in (*inputs.query.shape, *inputs.key.shape))
    if is_fixed and not plain_only.value:
        is_long = queries * inputs.key.shape[-3] >= _LONG.get(platform, _LONG["gpu"]) ** 2
        if is_long or platform == "gpu":
            arranged, its_limits, restore = arranging.in_four_axes(inputs, limits)
            if kernel := _choose(arranged, its_limits, is_long):
                _announce(NAMES[kernel])
                return restore(arranging.run(kernel, arranged, its_limits))
        if platform != "cpu":
            _announce("the plain equations")
    if limits.mask is None and limits.noise is None:
        if platform == "cpu":
            return short.normalised_last(*inputs)
        if platform == "tpu" and inputs.bias is None:
            return short.summed_by_product(*inputs[:3], lean)
    return plain(inputs, limits)


def best_kernel(inputs: Inputs, limits: Limits) -> Kernel:
    """For long sequences in four axes, before any check."""
    platform, is_local = hardware.platform(), arranging.sees_one_device()
    if platform == "gpu" and cudnn.runs_on(hardware.devices()[0]) and cudnn.takes(inputs, limits):
        # jax's own rules shard its tokens, but not reliably a bias or a mask.
        if is_local or not jax.tree.leaves((inputs.bias, limits)):
            return cudnn.attend
    elif platform == "tpu" and is_local and splash.takes(inputs, limits):
        return splash.attend
    return blockwise.for_cache if platform == "cpu" else blockwise.for_accelerator


def _choose(inputs: Inputs, limits: Limits, is_long: bool) -> Kernel | None:
    if (kernel := best_kernel(inputs, limits)) not in TRIAL_TOKENS:
        return kernel if is_long else None
    if isinstance(hardware.devices()[0], hardware.Imagined):
        return blockwise.for_accelerator  # It keeps the same arrays, and needs no library.
    if _agrees(kernel, checking.Trial.like(inputs, limits, TRIAL_TOKENS[kernel])):
        return kernel
    return blockwise.for_accelerator if is_long else None


def _agrees(kernel: Kernel, trial: checking.Trial) -> bool:
    if hardware.is_pretending():  # Nothing can run on a device that is only planned for.
        return True
    if fault := checking.fault(kernel, trial):
        message = f"Attention does without {NAMES[kernel]}, which failed its check here: {fault}"
        _say_once(logging.WARNING, message)
    return not fault


def _announce(path: str) -> None:
    if not hardware.is_pretending():
        _say_once(logging.INFO, f"Attention uses {path}.")


@functools.cache
def _say_once(level: int, message: str) -> None:
    log.log(level, message)
