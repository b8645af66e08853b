"""The top eigenvalue of the loss's Hessian: how sharp a minimum is (Chen et al., 2022)."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

from vit_jax.analysis import samples
from vit_jax.analysis.probing import summed_loss
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained

_TOLERANCE = 1e-3  # Of the residual, which bounds the distance to a true eigenvalue.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HessianEigenvalue(Result):
    """`estimates` has one for each step, and the last is `eigenvalue`."""

    count: int
    eigenvalue: float
    converged: bool
    estimates: np.ndarray

    def summary(self) -> str:
        return f"the top eigenvalue is {'' if self.converged else 'at least '}{self.eigenvalue:.4g}"

    def plot(self) -> Figure:
        figure = figures.new_figure(6.5, 4, f"{self.model}: {self.summary()}")
        axes = figure.subplots()
        axes.plot(np.arange(len(self.estimates)) + 1, self.estimates, "o-")
        axes.set(xlabel="Lanczos step", ylabel=f"Top Hessian eigenvalue, {self.count} examples")
        axes.locator_params("x", integer=True)
        return figure


def hessian_eigenvalue(
    net: Pretrained,
    examples: samples.Given,
    *,
    steps: int = 40,
    count: int | None = 256,
    split: str | None = None,
    batch: int | None = None,
) -> HessianEigenvalue:
    """The largest eigenvalue of the Hessian of the mean loss, by default on the train split.

    Each of at most `steps` passes over the examples multiplies the Hessian with one vector.
    """
    checked("steps", steps, Count)
    sample = samples.labelled(net, examples, count, split, trained_on=True)

    @jit_exact
    def add_product(total: Any, vector: Any, variables: Variables, batch: Batch) -> Any:
        gradient = jax.grad(lambda params: summed_loss(net, params, variables, batch) / len(sample))
        return optax.tree.add(total, jax.jvp(gradient, [variables["params"]], [vector])[1])

    def times_hessian(vector: Any) -> Any:
        total = jax.tree.map(np.zeros_like, vector)
        for each in sample.batches(net, batch=batch):
            total = jax.block_until_ready(add_product(total, vector, net.variables, each))
        return total

    rng, params = np.random.default_rng(0), net.variables["params"]
    start = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), params)
    iterations = lanczos(times_hessian, start, steps)
    estimates, converged = [], False
    for estimate, residual in hosts.progress(iterations, "Hessian", steps):
        estimates.append(estimate)
        if converged := residual <= _TOLERANCE * abs(estimate):
            break
    if not converged:
        log.warning(f"The eigenvalue has not settled in {steps} steps, so it is a lower bound.")
    name = net.description.model
    return HessianEigenvalue(name, len(sample), estimates[-1], converged, np.array(estimates))


def lanczos(
    multiply: Callable[[Any], Any], start: Any, steps: int
) -> Iterator[tuple[float, float]]:
    """After each step, the largest eigenvalue so far and its residual. Vectors are trees.

    It holds three vectors, where scipy's `eigsh` holds twenty: 7 GB for a ViT-B. Power iteration
    would find the most negative eigenvalue if that is larger in size.
    """
    diagonal, beside = list[float](), list[float]()
    vector, _ = _unit(start)
    before = vector
    for _ in range(steps):
        after, along, length = _next(multiply(vector), vector, before, (beside or [0.0])[-1])
        if not math.isfinite(along := float(along)):
            raise UserError("The loss of this model has no finite curvature. Has it diverged?")
        diagonal.append(along)
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        beside.append(float(length))
        yield float(values[-1]), abs(beside[-1] * float(vectors[-1, -1]))
        before, vector = vector, after


@jit_exact
def _next(product: Any, vector: Any, before: Any, overlap: float) -> tuple[Any, Any, Any]:
    along = sum(jax.tree.leaves(jax.tree.map(lambda p, v: (p * v).sum(), product, vector)))
    rest = jax.tree.map(lambda p, v, b: p - along * v - overlap * b, product, vector, before)
    after, length = _unit(rest)
    return after, along, length


@jit_exact
def _unit(vector: Any) -> tuple[Any, jax.Array]:
    length = optax.tree.norm(vector)
    return optax.tree.scale(1 / length, vector), length
