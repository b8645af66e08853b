"""Splash attention, jax's Pallas kernel for long sequences on a TPU."""

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.kernels.plain import Inputs, Limits, pad_axis, zero_blind_rows

_BLOCKS = (512, 384, 256, 128)  # It takes multiples of 128.
_OVERHEAD = 64  # We count a block as costing so many tokens more than it has.


def takes(inputs: Inputs, limits: Limits) -> bool:
    """Its only mask is one for each example's keys, as for padding."""
    is_padding = limits.mask is None or limits.mask.shape[1:3] == (1, 1)
    is_bare = inputs.bias is None and limits.noise is None
    return inputs.query.dtype == jnp.bfloat16 and is_padding and is_bare


def attend(inputs: Inputs, limits: Limits) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    (examples, queries, heads, _), keys = inputs.query.shape, inputs.key.shape[1]
    (down, rows), (across, columns) = _block_and_length(queries), _block_and_length(keys)
    blocks = dict(block_q=down, block_q_dkv=down, block_q_dq=down)
    blocks |= dict(block_kv=across, block_kv_dkv=across, block_kv_dq=across)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.FullMask((rows, columns))] * heads),
        block_sizes=splash.BlockSizes(**blocks),  # type: ignore[arg-type]
    )
    # A query sees the keys of its own segment, 1. Padding and hidden keys are in segment 0.
    mask = limits.mask
    visible = jnp.broadcast_to(True if mask is None else mask[:, 0, 0], (examples, keys))
    segments = splash.SegmentIds(
        jnp.ones((examples, rows), jnp.int32), pad_axis(visible, 1, columns).astype(jnp.int32)
    )
    query, key, value = (
        pad_axis(x, 1, length).swapaxes(1, 2)
        for x, length in zip(inputs[:3], (rows, columns, columns), strict=True)
    )
    output = jax.vmap(kernel)(query, key, value, segments)
    return zero_blind_rows(output.swapaxes(1, 2)[:, :queries], mask)


def _block_and_length(tokens: int) -> tuple[int, int]:
    block = min(_BLOCKS, key=lambda size: -(-tokens // size) * (size + _OVERHEAD))
    return block, -(-tokens // block) * block
