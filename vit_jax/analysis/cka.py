"""Linear centred kernel alignment (Kornblith et al., 2019), in batches (Nguyen et al., 2021)."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from pydantic import Field

from vit_jax.analysis import probing, samples
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Count, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained

_FEWEST = 4  # The unbiased estimate divides by n (n - 3).


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cka(Result):
    """`similarity` is [layers, other_layers]. Being unbiased, it may be a little below 0."""

    other_model: str
    count: int
    layers: list[str]
    other_layers: list[str]
    similarity: np.ndarray

    def summary(self) -> str:
        rows, columns = self.similarity.shape
        mean = np.nanmean(self.similarity)
        return f"{rows} layers against {columns} of {self.other_model}; mean CKA {mean:.2f}"

    def plot(self) -> Figure:
        figure = figures.new_figure(5.6, 4.8, f"CKA between layers, {self.count} examples")
        axes = figure.subplots()
        shown = axes.imshow(self.similarity, "magma", vmin=0, vmax=1, origin="lower", aspect="auto")
        axes.set(xlabel=f"Layer of {self.other_model}", ylabel=f"Layer of {self.model}")
        axes.locator_params(integer=True)
        figure.colorbar(shown, label="Linear CKA")
        return figure


def cka(
    net: Pretrained,
    images: samples.Given,
    other: Pretrained | None = None,
    *,
    every_layer: bool = False,
    count: int | None = 1024,
    split: str | None = None,
    batch: int | None = None,
) -> Cka:
    """How alike each layer of `net` is to each of its own, or to each of `other`.

    A layer is the output of a block; with `every_layer`, of each norm, convolution and projection
    too. Memory depends on `batch`, which is 16 unless given, and not on `count`.
    """
    nets = [net] if other is None or other is net else [net, other]
    if len(media := {each.preprocess.media.plural for each in nets}) > 1:
        raise UserError(f"Both models must take the same inputs, unlike {a_few(sorted(media))}.")
    checked("batch", batch := 16 if batch is None else batch, Annotated[Count, Field(ge=_FEWEST)])
    sample = samples.unlabelled(net, images, count, split, least=_FEWEST)
    readers = [_Grams(each, every_layer) for each in nets]
    leftover = len(sample) % batch

    def grams() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for each in sample.batches(*nets, batch=batch, title="CKA"):
            if (rows := each["mask"].sum()) >= _FEWEST:
                pairs = zip(readers, each["views"], strict=True)
                both = [read(views)[:, :rows, :rows] for read, views in pairs]
                yield both[0], both[-1]

    similarity = alignment(grams())
    if np.isnan(similarity).all():
        raise UserError("No layer tells these examples apart. Are they all the same?")
    if np.isnan(similarity).any():
        log.warning("Some layers give the same for every example, so their CKA is undefined.")
    model, other_model = net.description.model, nets[-1].description.model
    used = len(sample) - leftover * (leftover < _FEWEST)
    return Cka(model, other_model, used, readers[0].names, readers[-1].names, similarity)


def alignment(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """[A, B], from each batch's Gram matrices [A, n, n] and [B, n, n].

    The three HSIC terms are each summed over the batches, by their size, before the ratio is taken.
    """
    cross: Any = 0.0
    first: Any = 0.0
    second: Any = 0.0
    for pair in batches:
        a, b = map(_centred, pair)
        cross, first, second = cross + a @ b.T, first + (a * a).sum(1), second + (b * b).sum(1)
    with np.errstate(invalid="ignore"):
        return cross / np.sqrt(np.outer(first, second))


def _centred(grams: np.ndarray) -> np.ndarray:
    """[layers, n * n], such that the product of two is n times their unbiased HSIC."""
    n = grams.shape[-1]
    apart = 1 - np.eye(n)
    grams = grams * apart
    sums = grams.sum(-1, keepdims=True) / (n - 2)
    grams = grams - sums - sums.swapaxes(1, 2) + sums.sum(1, keepdims=True) / (n - 1)
    return (grams * apart).reshape(len(grams), -1) / np.sqrt(n - 3)


class _Grams:
    """Views -> [layers, n, n]. Only these leave the device. The first call finds the `names`."""

    def __init__(self, net: Pretrained, every_layer: bool) -> None:
        self.names: list[str] = []
        self._net, self._every_layer, self._compiled = net, every_layer, jit_exact(self._compute)

    def __call__(self, views: Any) -> np.ndarray:
        return np.asarray(self._compiled(self._net.variables, views))

    def _compute(self, variables: Variables, views: Any) -> jax.Array:
        layers, _ = probing.run(self._net, variables, self._net.preprocess.normalize(views))
        layers = layers if self._every_layer else probing.blocks(layers)
        self.names, rows = [layer.name for layer in layers], len(jax.tree.leaves(views)[0])
        if not layers:
            raise UserError(f"This {self._net.description.model} has no modules to compare.")
        # A shift does not change the result, and this one keeps a large mean from drowning it.
        shifted = (x - x[0] for x in (layer.output.reshape(rows, -1) for layer in layers))
        return jnp.stack([x @ x.T for x in shifted])
