"""Checks that the devices are there and compute correctly. Each check says what it found."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.layers.kernels import checking, choosing
from vit_jax.runtime import hardware, meshes
from vit_jax.runtime.compiling import jit_exact
from vit_jax.runtime.precision import compute_dtype

# Float32 gives about 3e-7. TF32 would give 3e-4, and bfloat16 2e-3.
_FLOAT32_TOLERANCE = 1e-5
_TOKENS = 1025  # Long on every kind of device, and odd, as with a class token.
_ATTENTIONS = {
    "a class token": checking.Trial(_TOKENS, _TOKENS),
    "padding": checking.Trial(_TOKENS, _TOKENS, mask=(True, False, False, True)),
    "a causal mask": checking.Trial(_TOKENS, _TOKENS, mask=(False, False, True, True)),
    "a bias": checking.Trial(_TOKENS, _TOKENS, bias=True),
    "dropout": checking.Trial(_TOKENS, _TOKENS, dropout=True),
}


class Failed(Exception):
    pass


def devices() -> str:
    found = hardware.devices()
    if message := hardware.unseen_accelerator():
        raise Failed(message)
    for device in jax.local_devices():
        if jax.device_put(np.arange(1000), device).sum() != 499_500:
            raise Failed(f"Device {device.id} adds wrongly.")
    capability = getattr(found[0], "compute_capability", None)
    return (
        f"{len(found)} x {found[0].device_kind}{f' ({capability})' if capability else ''} on "
        f"{jax.process_count()} host(s), {hardware.device_memory() / 2**30:.1f} GiB each; "
        f"training takes {compute_dtype('auto')}"
    )


def precision() -> str:
    left, right = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    gap = relative_gap(jit_exact(jnp.matmul)(left, right), left.astype(np.float64) @ right)
    detail = f"A float32 product is off by {gap:.1g} of the result"
    if not gap <= _FLOAT32_TOLERANCE:
        raise Failed(f"{detail}, so it was computed with fewer bits.")
    return detail


def attention() -> str:
    """Each kind of attention, by the kernel that this device would take for it."""
    paths: dict[str, list[str]] = {}
    faults = []
    for name, kind in _ATTENTIONS.items():
        trial = dataclasses.replace(kind, dtype=compute_dtype("auto"))
        inputs, limits = trial.arrays()
        with jax.set_mesh(meshes.create_mesh()):
            kernel = choosing.best_kernel(inputs, limits)
        paths.setdefault(choosing.NAMES[kernel], []).append(name)
        if fault := checking.fault(kernel, trial):
            faults.append(f"With {name}, {choosing.NAMES[kernel]} fails: {fault}.")
    if faults:
        raise Failed(" ".join(faults))
    agreed = "; ".join(f"{path} with {', '.join(names)}" for path, names in paths.items())
    return f"Equal to the plain equations, gradients too: {agreed}"


def relative_gap(found: jax.Array | np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected))
