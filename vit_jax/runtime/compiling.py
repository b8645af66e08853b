"""Keeps compiled programs between launches, and compiles forward passes for this machine."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from vit_jax.core.machine import cpu_flags
from vit_jax.io.files import cache_folders
from vit_jax.runtime import hardware, internals
from vit_jax.runtime.precision import true_float32

_MOST_BYTES = 2**30
# Trying out Triton's kernels takes a third of the time to compile, and cuBLAS's are as fast.
_FOR_GPU = {"xla_gpu_enable_triton_gemm": False}


def keep_compiled() -> None:
    """Turns on jax's persistent cache, unless the user has set that up, or off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    local, shared = cache_folders("compiled")
    if not shared:
        with contextlib.suppress(OSError):
            local.mkdir(parents=True, exist_ok=True)
            # jax dates an entry once it is whole, and never replaces one that a kill cut short.
            for entry in local.glob("*-cache"):
                if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                    entry.unlink(missing_ok=True)
        if not (local.is_dir() and os.access(local, os.W_OK)):
            return
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(shared or local))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Or a program that holds cuDNN's attention would have another key in every process.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    compilation_cache.reset_cache()  # jax decides at its first compilation whether it has a cache.


def jit_exact(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with float32 products computed in float32 on every device."""

    @functools.wraps(function)
    def exact(*arguments: Any) -> Any:
        with true_float32():
            return function(*arguments)

    return jax.jit(exact, **options)


def jit_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit_exact`, for a function that takes no gradient."""
    plain = jit_exact(function)
    if not (options := _forward_options()):
        return plain
    tuned = jit_exact(function, compiler_options=options)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Only the outermost jit may have options.
        return (plain if internals.is_tracing() else tuned)(*arguments)

    return call


def device_options() -> dict[str, Any]:
    """For any program that is not within another."""
    return _FOR_GPU if hardware.platform() == "gpu" else {}


def _forward_options() -> dict[str, Any]:
    if jax.__version_info__ < (0, 12) or hardware.platform() != "cpu":
        return device_options()
    if "avx512f" in cpu_flags():
        return {"xla_cpu_prefer_vector_width": 512}  # XLA's own loops would use half of it.
    return _large_matrix_options()


def large_step_options() -> dict[str, Any]:
    """For the training step of a large model, whose every product keeps all cores busy."""
    if jax.__version_info__ < (0, 12) or hardware.platform() != "cpu":
        return device_options()
    # The default order runs operations side by side, and needs a third more memory for that.
    order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return order | _large_matrix_options()


def _large_matrix_options() -> dict[str, Any]:
    """With AVX2 alone, Eigen beats YNNPACK, the default, on large matrices, and loses on small."""
    if "avx2" in cpu_flags() and "avx512f" not in cpu_flags():
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {}
