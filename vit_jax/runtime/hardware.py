"""The devices that defaults are derived for: this job's, or those of a slice being planned."""

import contextlib
import contextvars
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.log import log
from vit_jax.core.machine import usable_memory
from vit_jax.runtime import internals


class Generation(NamedTuple):
    """Of TPUs. Rates are of one device: a core up to v3, and a chip from v4 on."""

    hertz: float
    flops_per_cycle: int  # In bfloat16.
    cores_per_chip: int  # What a slice's name counts.
    dimensions: int
    chips: tuple[int, ...]
    gibibytes: int
    gigabytes_per_second: int


class Imagined(NamedTuple):
    """Stands for a device that there is no compiler for."""

    platform: str
    device_memory_bytes_limit: int
    compute_capability: str = ""


_POWERS = tuple(2**n for n in range(13))
GENERATIONS = {
    "v2": Generation(700e6, 2**15, 2, 2, (4, 16, 64, 128, 256), 8, 300),
    "v3": Generation(940e6, 2**16, 2, 2, (4, *_POWERS[4:11]), 16, 450),
    "v4": Generation(1050e6, 2**18, 2, 3, _POWERS[2:12], 32, 1200),
    "v5e": Generation(1500e6, 2**17, 1, 2, (1, *_POWERS[2:9]), 16, 819),
    "v5p": Generation(1750e6, 2**18, 2, 3, _POWERS[2:13], 95, 2765),
    "v6e": Generation(1750e6, 2**19, 1, 2, (1, *_POWERS[2:9]), 32, 1640),
}

# With these libtpu asks no metadata server, writes no logs, and lets two plans run at once.
OFFLINE_LIBTPU = dict(
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v3-8",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

TPU_CHIPS = internals.count_tpu_chips()  # Of this machine.

# Installed only for `plan`, libtpu would greet every other command with errors.
if importlib.util.find_spec("libtpu") and not TPU_CHIPS:
    os.environ.update({k: v for k, v in OFFLINE_LIBTPU.items() if k not in os.environ})

_planned: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("planned", default=())


@contextlib.contextmanager
def pretending(devices: Sequence[Any]) -> Iterator[None]:
    token = _planned.set(devices)
    try:
        yield
    finally:
        _planned.reset(token)


def is_pretending() -> bool:
    return bool(_planned.get())


def devices() -> Sequence[Any]:
    """Those of all hosts."""
    return _planned.get() or _real_devices()


@functools.cache
def _real_devices() -> Sequence[Any]:
    try:
        found = jax.devices()
    except RuntimeError as error:
        raise UserError(f"jax cannot start: {first_line(error)} {_how_to_install()}") from error
    if message := unseen_accelerator():
        log.warning(message)
    return found


def unseen_accelerator() -> str:
    """What to tell a user whose GPU or TPU lies idle; "" if none does, or if that was asked for."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_wanted = is_hidden or jax.config.values["jax_platforms"]
    if is_wanted or jax.default_backend() != "cpu" or not (cure := _how_to_install()):
        return ""
    kind = "a TPU" if TPU_CHIPS else "an NVIDIA GPU"
    return f"This machine has {kind}, but jax cannot see it, so all runs on the CPU. {cure}"


def _how_to_install() -> str:
    """The advice names jax, since for an extra of ours pip would seek this package on PyPI."""

    def command(extra: str) -> str:
        return f"pip install 'jax[{extra}]=={jax.__version__}'"

    if TPU_CHIPS:
        return f"Run {command('tpu')}, and check that no other process holds the TPU."
    if internals.has_nvidia_gpu():
        return (
            f"Run {command('cuda13')}. If nvidia-smi shows a driver before 580, or the card is "
            f"older than a T4, run {command('cuda12')} instead."
        )
    return ""


def platform() -> str:
    """What a model that is being traced will run on: "cpu", "gpu" or "tpu"."""
    chosen = jax.config.values["jax_default_device"]
    if chosen and not _planned.get():
        return chosen if isinstance(chosen, str) else chosen.platform
    return devices()[0].platform


def device_memory() -> int:
    """The bytes that a program may use on each device."""
    if planned := _planned.get():
        return planned[0].device_memory_bytes_limit
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return usable_memory() // jax.local_device_count()
