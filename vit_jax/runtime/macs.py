"""Counts the multiply-adds of the matrix products and convolutions in a traced function."""

import math
from typing import Any

import jax.extend


def count_macs(jaxpr: Any) -> int:
    return sum(map(macs_of, jaxpr.eqns))


def macs_of(equation: Any) -> int:
    """On all devices together."""
    name, settings = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = settings["dimension_numbers"]
        length = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return equation.outvars[0].aval.size * length
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        outputs = kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
        return equation.outvars[0].aval.size * kernel.size // outputs
    times = settings["mesh"].size if name == "shard_map" else 1
    times = settings["length"] if name == "scan" else times
    return times * sum(map(count_macs, jax.extend.core.jaxprs_in_params(settings)))
