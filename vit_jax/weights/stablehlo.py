"""A function and its weights as one portable program, which `jax.export.deserialize` reads."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.io.publishing import json_bytes

_MOST_BYTES = 2**31 - 2**26  # Its container has 32-bit offsets, and holds the code too.


def pack(
    function: Callable[..., Any],
    variables: Variables,
    inputs: tuple[Any, ...],
    about: Mapping[str, Any],
) -> dict[str, bytes]:
    """`function(variables, *inputs)`, where `inputs` are shapes, some of them symbolic."""
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(variables))) > _MOST_BYTES:
        raise UserError(
            f"A StableHLO file holds under 2 GiB, and these weights have {size / 2**30:.1f}. "
            "Take another format."
        )
    on_host = jax.device_get(variables)
    whole = jax.jit(lambda *given: function(jax.tree.map(jax.numpy.asarray, on_host), *given))
    with jax.default_matmul_precision("highest"):  # Or a TPU would multiply in bfloat16.
        program = jax.export.export(whole, platforms=("cpu", "cuda", "tpu"))(*inputs)
    return {"model.stablehlo": bytes(program.serialize()), "model.json": json_bytes(about)}


def any_batch() -> Any:
    return jax.export.symbolic_shape("batch")[0]
