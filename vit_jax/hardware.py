"""The devices that defaults are derived for: this job's, or those of a slice being planned."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from vit_jax.machine import usable_memory

_planned: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("planned", default=())


@contextlib.contextmanager
def pretending(devices: Sequence[Any]) -> Iterator[None]:
    token = _planned.set(devices)
    try:
        yield
    finally:
        _planned.reset(token)


def devices() -> Sequence[Any]:
    """Those of all hosts."""
    return _planned.get() or jax.devices()


def device_memory() -> int:
    """The bytes that a program may use on each device."""
    if planned := _planned.get():
        return planned[0].device_memory_bytes_limit
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return usable_memory() // jax.local_device_count()
