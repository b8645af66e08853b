"""A function and its weights as one portable program, which `jax.export.deserialize` reads."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, replace_leaves
from vit_jax.io.publishing import json_bytes
from vit_jax.weights.description import Arrays
from vit_jax.weights.scaled import multiplied

_MOST_BYTES = 2**31 - 2**26  # Its container has 32-bit offsets, and holds the code too.


def pack(
    function: Callable[..., Any],
    variables: Variables,
    stored: Arrays,
    inputs: tuple[Any, ...],
    about: Mapping[str, Any],
) -> dict[str, bytes]:
    """`function(variables, *inputs)`, where `inputs` are shapes, some of them symbolic.

    `stored` has the variables by their names, in the form that the file is to hold.
    """
    if (size := sum(array.nbytes for array in stored.values())) > _MOST_BYTES:
        raise UserError(
            f"A StableHLO file holds under 2 GiB, and these weights have {size / 2**30:.1f}. "
            "Take another format."
        )

    @jax.jit
    def whole(*given: Any) -> Any:
        arrays = multiplied(jax.tree.map(jax.numpy.asarray, stored))
        return function(replace_leaves(variables, arrays), *given)

    with jax.default_matmul_precision("highest"):  # Or a TPU would multiply in bfloat16.
        program = jax.export.export(whole, platforms=("cpu", "cuda", "tpu"))(*inputs)
    return {"model.stablehlo": bytes(program.serialize()), "model.json": json_bytes(about)}


def any_batch() -> Any:
    return jax.export.symbolic_shape("batch")[0]
