"""Checks this machine's devices, and reports what a maintainer would ask about them."""

import dataclasses
import importlib.metadata
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import vit_jax
from vit_jax.api.doctor import computing, training
from vit_jax.core.errors import first_line
from vit_jax.core.log import log
from vit_jax.core.machine import cpu_flags, usable_cores, usable_memory
from vit_jax.io.files import PathLike

_PACKAGES = ("jax", "libtpu", "nvidia-cudnn", "flax", "optax", "orbax-checkpoint", "numpy")
_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")
# Only these, since other variables name the user's folders, buckets and hosts.
_VARIABLES = ("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS")


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    seconds: float


def describe_machine() -> dict[str, str]:
    found = {each.name: each.version for each in importlib.metadata.distributions()}
    packages = [f"{name} {found[name]}" for name in sorted(found) if name.startswith(_PACKAGES)]
    processor = [platform.machine(), *(flag for flag in _FLAGS if flag in cpu_flags())]
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    return {
        "vit-jax": vit_jax.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.release()}",
        "Packages": ", ".join(packages),
        "Host": f"{usable_cores()} cores ({', '.join(processor)}), "
        f"{usable_memory() / 2**30:.0f} GiB",
        "Variables": _anonymous(" ".join(variables)) or "None",
    }


def examine(workdir: PathLike | None) -> Iterator[Finding]:
    """One failed check does not stop the others."""
    checks: dict[str, Callable[[], str]] = {
        "Devices": computing.devices,
        "Precision": computing.precision,
        "Attention": computing.attention,
        "Sharded step": training.sharded_step,
        "Saving": lambda: training.saving(workdir),
    }
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        for name, check in checks.items():
            start = time.perf_counter()
            try:
                ok, detail = True, check()
            except computing.Failed as failure:
                ok, detail = False, str(failure)
            except Exception as error:  # Whatever a driver or a compiler raises.
                ok, detail = False, f"{type(error).__name__}: {first_line(error)}"
            yield Finding(name, ok, _anonymous(detail), round(time.perf_counter() - start, 1))
    finally:
        log.setLevel(level)


def _anonymous(text: str) -> str:
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")
