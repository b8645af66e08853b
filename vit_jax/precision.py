"""Chooses the type that models compute in. Weights are always float32."""

from typing import Any

import jax
import jax.numpy as jnp

from vit_jax import hardware
from vit_jax.errors import check_choice
from vit_jax.machine import cpu_flags


def compute_dtype(dtype: Any) -> str:
    """The name of `dtype`; for "auto", bfloat16 where that is faster and float32 elsewhere."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    check_choice("dtype", name, ("auto", "bfloat16", "float32"))
    if name == "auto":
        return "bfloat16" if bfloat16_is_faster(hardware.devices()[0]) else "float32"
    return name


def bfloat16_is_faster(device: Any) -> bool:
    if device.platform == "tpu":
        return True
    if device.platform == "gpu":
        # NVIDIA reports a version, with bfloat16 from 8.0 (Ampere); AMD reports a name.
        capability = str(getattr(device, "compute_capability", "0"))
        return capability.startswith("gfx") or float(capability) >= 8
    # XLA uses the processor's bfloat16 instructions from jax 0.12 on.
    return jax.__version_info__ >= (0, 12) and bool({"avx512_bf16", "amx_bf16"} & cpu_flags())
