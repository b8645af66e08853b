"""Tries a kernel against the plain equations, on this machine's own device."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.core.errors import first_line
from vit_jax.layers.dropout import Noise
from vit_jax.layers.kernels import arranging
from vit_jax.layers.kernels.plain import Inputs, Kernel, Limits, plain
from vit_jax.runtime.compiling import device_options

# Shares of the result's norm. Rounding to bfloat16 gives about 0.005, and a wrong key 0.1 or more.
_TOLERANCES = dict(bfloat16=0.03, float32=1e-4)
_EXAMPLES, _HEADS = 2, 3


@dataclasses.dataclass(frozen=True)
class Trial:
    """A small attention. `mask` says along which of the scores' four axes the mask differs."""

    queries: int
    keys: int
    width: int = 64
    dtype: str = "bfloat16"
    bias: bool = False
    mask: tuple[bool, ...] | None = None
    dropout: bool = False

    @classmethod
    def like(cls, inputs: Inputs, limits: Limits, tokens: int) -> "Trial":
        """With about `tokens`, which is even, and an odd length where the real one is odd."""
        query, key, _, bias = inputs
        return cls(
            queries=tokens + query.shape[1] % 2,
            keys=tokens + key.shape[1] % 2,
            width=query.shape[-1],
            dtype=query.dtype.name,
            bias=bias is not None,
            mask=None if limits.mask is None else tuple(size > 1 for size in limits.mask.shape),
            dropout=limits.noise is not None,
        )

    def arrays(self) -> tuple[Inputs, Limits]:
        rng, scores = np.random.default_rng(0), (_EXAMPLES, _HEADS, self.queries, self.keys)
        query, key, value = (
            rng.standard_normal((_EXAMPLES, tokens, _HEADS, self.width))
            for tokens in (self.queries, self.keys, self.keys)
        )
        # All scores lie well below zero, so that a padded key would take most of the weight.
        query[..., 0], key[..., 0] = -4 * self.width**0.5, 2
        tokens = (jnp.asarray(x, self.dtype) for x in (query * self.width**-0.5, key, value))
        bias: Any = rng.standard_normal((1, *scores[1:]), np.float32) if self.bias else None
        mask: Any = self.mask and rng.random(np.where(self.mask, scores, 1)) < 0.7
        noise = Noise.of(scores, 0.25, jax.random.key(0)) if self.dropout else None
        return Inputs(next(tokens), next(tokens), next(tokens), bias), Limits(mask, noise)


@functools.cache
def fault(kernel: Kernel, trial: Trial) -> str:
    """Why the kernel cannot be used; "" if its output and its gradients agree."""
    with ThreadPoolExecutor(1) as outside:  # A new thread is outside the caller's trace and mesh.
        try:
            gap = outside.submit(largest_gap, kernel, trial).result()
        except Exception as error:  # Whatever a driver or a compiler raises.
            return first_line(error)
    return "" if gap <= _TOLERANCES[trial.dtype] else f"it is off by {gap:.2g} of the result"


def largest_gap(kernel: Kernel, trial: Trial) -> float:
    """Among the outputs and the gradients, as a share of the norm; NaN if one is not finite."""
    inputs, limits, _ = arranging.in_four_axes(*trial.arrays())
    slope = np.random.default_rng(1).standard_normal(inputs.query.shape, np.float32)

    def results(function: Kernel, inputs: Inputs) -> list[np.ndarray]:
        @functools.partial(jax.jit, compiler_options=device_options())
        def measure(inputs: Inputs, limits: Limits, slope: Any) -> Any:
            output, backward = jax.vjp(lambda x: function(x, limits), inputs)
            # Inference is another kernel, which keeps nothing for a gradient.
            return function(inputs, limits), output, backward(slope.astype(output.dtype))

        return [np.asarray(x, np.float32) for x in jax.tree.leaves(measure(inputs, limits, slope))]

    with jax.default_matmul_precision("highest"):
        found = results(functools.partial(arranging.run, kernel), inputs)
        expected = results(plain, jax.tree.map(jnp.float32, inputs))
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
