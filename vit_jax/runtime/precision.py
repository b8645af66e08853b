"""Chooses the type that models compute in. Weights are always float32."""

import collections
import contextlib
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.core.errors import check_choice
from vit_jax.core.machine import cpu_flags
from vit_jax.runtime import hardware, internals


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


def true_float32() -> contextlib.AbstractContextManager[Any]:
    """Float32 products that are traced within it stay float32, unless the user has told jax else.

    By default a TPU rounds their inputs to bfloat16, and an A100 or a newer card to TF32.
    """
    if hardware.platform() == "cpu" or jax.config.values["jax_default_matmul_precision"]:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def rounding_once(forward: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`forward(variables, inputs)`, which keeps 16-bit copies of weights from call to call.

    For one image, rounding the weights anew would be a fifth of the time. The result is the same.
    """
    given: list[Any] = []
    rounded: list[Any] = []

    def call(variables: Any, inputs: Any) -> Any:
        if internals.is_tracing():
            return forward(variables, inputs)
        leaves, tree = jax.tree.flatten(variables)
        if len(leaves) != len(given) or not all(map(operator.is_, leaves, given)):
            uses = _uses(jax.make_jaxpr(forward)(variables, inputs).jaxpr)
            rounded[:] = [
                x.astype(jnp.bfloat16) if isinstance(x, jax.Array) and use == {"bfloat16"} else x
                for x, use in zip(leaves, uses, strict=False)
            ]
            given[:] = leaves
        return forward(jax.tree.unflatten(tree, rounded), inputs)

    return call


def _uses(jaxpr: Any) -> list[set[str]]:
    """For each input, the types that it is converted to and the other operations that read it."""
    uses = collections.defaultdict[int, set[str]](set)
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            each = _uses(equation.params["jaxpr"].jaxpr)
        else:
            name = equation.primitive.name
            name = str(equation.params["new_dtype"]) if name == "convert_element_type" else name
            each = [{name}] * len(equation.invars)
        for variable, use in zip(equation.invars, each, strict=True):
            uses[id(variable)] |= use
    for variable in jaxpr.outvars:
        uses[id(variable)].add("result")
    return [uses[id(variable)] for variable in jaxpr.invars]
