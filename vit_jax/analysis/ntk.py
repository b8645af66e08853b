"""The neural tangent kernel, whose condition number tells how hard a model is to train."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure

from vit_jax.analysis import probing, samples
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.core.log import log
from vit_jax.core.machine import usable_memory
from vit_jax.core.trees import Variables
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained

_MEMORY_SHARE = 0.25  # For gradients. Those that do not fit are computed again.
_RESOLVED = 1e-7  # Below this share of the largest, a float32 eigenvalue is rounding.
_CHUNK = 2**16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NtkSpectrum(Result):
    """The `eigenvalues` of `kernel` [count, count] fall, and `condition` is first over last."""

    count: int
    condition: float
    eigenvalues: np.ndarray
    kernel: np.ndarray

    def summary(self) -> str:
        return f"the NTK's condition number is {self.condition:.4g}"

    def plot(self) -> Figure:
        figure = figures.new_figure(6.5, 4, f"{self.model}: {self.summary()}")
        axes = figure.subplots()
        axes.semilogy(np.arange(self.count) + 1, self.eigenvalues, "o-")
        axes.set(xlabel="Rank", ylabel=f"Eigenvalue of the NTK on {self.count} examples")
        axes.locator_params("x", integer=True)
        return figure


def ntk_spectrum(
    net: Pretrained,
    images: samples.Given,
    *,
    outputs: int = 10,
    count: int | None = 32,
    split: str | None = None,
) -> NtkSpectrum:
    """The kernel of two examples is the product of a logit's gradients on them.

    It is averaged over the logits; if there are more than `outputs`, over so many evenly spaced.
    """
    checked("outputs", outputs, Count)
    if "classes" not in net.reads:
        model = net.description.model
        raise UserError(f"The NTK is for a classifier or a backbone, unlike {model}.")
    sample = samples.unlabelled(net, images, count, split, least=2)
    views = [each["views"][0] for each in sample.batches(net, batch=1)]
    width = jax.eval_shape(lambda: probing.logits(net, net.variables, views[0])).shape[-1]
    chosen = np.linspace(0, width - 1, min(outputs, width)).round().astype(int)

    @jit_exact
    def gradient(variables: Variables, view: Any, output: Any) -> jax.Array:
        def logit(params: Any) -> jax.Array:
            return probing.logits(net, {**variables, "params": params}, view)[0, output]

        return ravel_pytree(jax.grad(logit)(variables["params"]))[0]

    size = sum(leaf.size for leaf in jax.tree.leaves(net.variables["params"]))
    most = min(int(_MEMORY_SHARE * usable_memory() / (4 * size)) or 1, len(views))
    held, kernel = np.empty((most, size), np.float32), np.zeros((len(views),) * 2)
    starts = range(0, len(views), most)
    turns = [(a, b) for a in starts for b in range(a, len(views))]
    every = itertools.product(chosen, turns)
    for output, (start, row) in hosts.progress(every, "Gradients", len(chosen) * len(turns)):
        own = np.asarray(gradient(net.variables, views[row], output))
        if row - start < most:
            held[row - start] = own
        others = held[: row - start + 1]
        kernel[row, start : start + len(others)] += _products(others, own) / len(chosen)
    return _spectrum(net.description.model, kernel + np.tril(kernel, -1).T)


def _products(rows: np.ndarray, vector: np.ndarray) -> Any:
    """In parts, since a float32 sum of millions loses the digits that small eigenvalues need."""
    parts = (slice(start, start + _CHUNK) for start in range(0, len(vector), _CHUNK))
    each = [np.einsum("np,p->n", rows[:, x], vector[x]) for x in parts]
    return np.sum(each, 0, np.float64)


def _spectrum(model: str, kernel: np.ndarray) -> NtkSpectrum:
    if not np.isfinite(kernel).all():
        raise UserError("This model's gradients are not finite. Has it diverged?")
    values = np.linalg.eigvalsh(kernel)[::-1]
    if is_singular := values[-1] <= _RESOLVED * values[0]:
        log.warning("The kernel is singular, as far as float32 can tell. Are two examples alike?")
    condition = math.inf if is_singular else float(values[0] / values[-1])
    return NtkSpectrum(model, len(kernel), condition, values, kernel)
