"""NVIDIA's fused attention, which never stores the scores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.kernels.plain import Inputs, Limits, pad_axis, zero_blind_rows

_LOWEST = -(2.0**40)  # cuDNN gets NaN from a bias of minus infinity.


def runs_on(device: Any) -> bool:
    """From Ampere on. jax does not check that. AMD's cards report a name such as gfx90a."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8


def takes(inputs: Inputs, limits: Limits) -> bool:
    """jax 0.10 silently gives no gradient to a bias that differs between the examples."""
    query, bias = inputs.query, inputs.bias
    is_shared = bias is None or (bias.shape[0] == 1 and not any(x is not None for x in limits))
    return query.dtype == jnp.bfloat16 and query.shape[-1] % 8 == 0 and is_shared


def attend(inputs: Inputs, limits: Limits) -> Array:
    def is_kernel(primitive: Any, *_: Any, **__: Any) -> bool:
        return primitive.name.startswith("dot_product_attention")

    # Dropout's mask is as large as the scores, so the gradient draws it again.
    return jax.checkpoint(_attend, prevent_cse=bool(limits.noise), policy=is_kernel)(inputs, limits)


def _attend(inputs: Inputs, limits: Limits) -> Array:
    (query, key, value, bias), (mask, noise) = inputs, limits
    examples, queries, heads, _ = query.shape
    if mask is not None:  # A query that sees nothing might get NaN, which no zero would cancel.
        mask |= ~mask.any(-1, keepdims=True)
    if noise:
        # cuDNN's own dropout counts its calls, so a resumed run would draw other masks. Here each
        # key has a twin with a value of zero, which takes its weight wherever that is dropped.
        kept = noise.kept(key.shape[1])
        twins = (kept, ~kept) if mask is None else (kept & mask, ~kept & mask)
        mask = jnp.concatenate(twins, -1)
        key, value = jnp.concatenate([key, key], 1), pad_axis(value, 1, 2 * key.shape[1])

    # The gradient needs even lengths.
    keys = key.shape[1]
    rows, columns = queries + queries % 2, keys + keys % 2

    def like_scores(x: Array, heads: int) -> Array:
        x = jnp.broadcast_to(x, (len(x), heads, queries, keys))
        return jnp.pad(
            pad_axis(x, 3, columns), [(0, 0), (0, 0), (0, rows - queries), (0, 0)], "edge"
        )

    options: dict[str, Any] = {}
    if mask is not None:
        options["mask"] = like_scores(mask, mask.shape[1])
    elif (rows, columns) != (queries, keys):
        options["query_seq_lengths"] = jnp.full(examples, queries, jnp.int32)
        options["key_value_seq_lengths"] = jnp.full(examples, keys, jnp.int32)
    if bias is not None:
        options["bias"] = like_scores(jnp.maximum(bias, _LOWEST).astype(query.dtype), heads)
    padded = pad_axis(query, 1, rows), pad_axis(key, 1, columns), pad_axis(value, 1, columns)
    output = jax.nn.dot_product_attention(*padded, scale=1.0, implementation="cudnn", **options)
    output = zero_blind_rows(output[:, :queries], limits.mask)
    return output / (1 - noise.rate) if noise else output
