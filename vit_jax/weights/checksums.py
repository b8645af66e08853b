"""Checksums that do not depend on how an array is sharded.

Each element's bits are mixed with its index, and the results are summed modulo 2^32. The mix is a
bijection, so a change to any one element changes the sum; and a sum can be taken shard by shard.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.layers.dropout import flat_index

_CHUNK = 2**16  # Elements that stay in the processor's cache.
_SMALL = 2**18  # Quicker to fetch than to compile for.


class Summary(NamedTuple):
    checksum: int
    finite: bool


def summarise(arrays: Mapping[str, jax.Array]) -> dict[str, Summary]:
    """Computed where the shards lie. All hosts must call it."""
    summaries = {}
    for name, array in arrays.items():  # One at a time, so that each shape is compiled only once.
        if array.size < _SMALL and (array.is_fully_addressable or array.is_fully_replicated):
            values = np.asarray(array)
            checksum, finite = of_numpy(values), np.isfinite(values).all()
        else:
            checksum, finite = jax.device_get(_summarise(array))
        summaries[name] = Summary(int(checksum), bool(finite))
    return summaries


def of_numpy(array: np.ndarray) -> int:
    """The checksum that `summarise` gives."""
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 4)}")
    total = 0
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK].astype(np.uint32)
        index = np.arange(len(chunk), dtype=np.uint32) + np.uint32(start % 2**32)
        total += int(_mix(chunk, index).sum(dtype=np.uint32))
    return total % 2**32


def of_json(data: Any) -> str:
    # Through JSON first, which turns all keys into text, as they are when it is read back.
    text = json.dumps(json.loads(json.dumps(data)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


@jax.jit
def _summarise(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    numbers = array.astype(jnp.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(numbers, np.dtype(f"u{min(array.itemsize, 4)}"))
    mixed = _mix(words.astype(jnp.uint32), flat_index(words.shape))
    return mixed.sum(dtype=jnp.uint32), jnp.isfinite(array).all()


def _mix(words: Any, index: Any) -> Any:
    """MurmurHash3's finaliser. It is part of the checkpoint format."""
    bits = words + index * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
