"""Counts the multiply-adds of the matrix products and convolutions in a traced function."""

import math
from typing import Any

import jax.extend


def count_macs(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        settings = equation.params
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = settings["dimension_numbers"]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += equation.outvars[0].aval.size * length
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            outputs = kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * kernel.size // outputs
        trips = settings["length"] if equation.primitive.name == "scan" else 1
        total += trips * sum(map(count_macs, jax.extend.core.jaxprs_in_params(settings)))
    return total
