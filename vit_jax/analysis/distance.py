"""How far each head looks (Dosovitskiy et al., 2021)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vit_jax.analysis import attention_layers, samples
from vit_jax.analysis.attention_layers import Layout
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.trees import Variables
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttentionDistance(Result):
    """
    Attributes:
      distances: for each layer, the mean of each head in pixels.
      uniform: for each layer, that of a head which weighs all the patches it can see alike.
    """

    count: int
    layers: list[str]
    distances: list[np.ndarray]
    uniform: np.ndarray

    def summary(self) -> str:
        ends = self.distances[0], self.distances[-1]
        first, last = (f"{each.min():.0f} to {each.max():.0f} px" for each in ends)
        return f"heads reach {first} in the first layer, and {last} in the last"

    def plot(self) -> Figure:
        title = f"{self.model}: attention distance, {self.count} images"
        figure = figures.new_figure(6.5, 4, title)
        axes = figure.subplots()
        places = np.repeat(np.arange(len(self.layers)), list(map(len, self.distances)))
        axes.scatter(places, np.concatenate(self.distances), s=18, alpha=0.6, label="a head")
        axes.plot([each.mean() for each in self.distances], "C1", label="their mean")
        axes.plot(self.uniform, "k:", label="uniform attention")
        axes.set(xlabel="Layer", ylabel="Mean distance (pixels)", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        return figure


def attention_distance(
    net: Pretrained,
    images: samples.Given,
    *,
    count: int | None = 128,
    split: str | None = None,
    batch: int | None = None,
) -> AttentionDistance:
    """The distance from a patch to those it attends to, weighted by that attention.

    Class tokens are left out, and each patch's other weights are scaled to a sum of 1.
    """
    layouts = attention_layers.layouts(net)
    sample = samples.unlabelled(net, images, count, split)

    @jit_exact
    def sums(variables: Variables, views: Any, mask: Any) -> list[jax.Array]:
        weights = attention_layers.weights(net, variables, views)
        each = map(mean_distance, weights, layouts)
        return [jnp.where(mask[:, None], x, 0).sum(0) for x in each]

    found = [
        jax.device_get(sums(net.variables, each["views"][0], each["mask"]))
        for each in sample.batches(net, batch=batch, title="Attention")
    ]
    names = [layout.name for layout in layouts]
    distances = [np.array(each, float).sum(0) / len(sample) for each in zip(*found, strict=True)]
    uniform = np.array([_uniform(layout) for layout in layouts])
    return AttentionDistance(net.description.model, len(sample), names, distances, uniform)


def mean_distance(weights: Any, layout: Layout) -> jax.Array:
    """[N, groups, heads, T, T] -> [N, heads], in pixels."""
    distances, between_patches = _distances(layout)
    weights = weights * between_patches[:, None]
    totals = weights.sum(-1)
    reach = (weights * distances[:, None]).sum(-1) / jnp.where(totals > 0, totals, 1)
    return reach.sum((1, 3)) / jnp.maximum((totals > 0).sum((1, 3)), 1)


def _distances(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """[groups, T, T] each: the pixels between two tokens, and whether both are patches."""
    cells = layout.members - layout.prefix
    rows, columns = (x[:, :, None] - x[:, None] for x in np.divmod(cells, layout.grid[1]))
    between_patches = (cells >= 0)[:, :, None] & (cells >= 0)[:, None]
    if len(cells) > 1:  # A shifted window may hold opposite edges, which never meet.
        between_patches &= np.maximum(abs(rows), abs(columns)) < math.isqrt(cells.shape[1])
    return np.float32(layout.pixels) * np.hypot(rows, columns, dtype=np.float32), between_patches


def _uniform(layout: Layout) -> float:
    distances, visible = _distances(layout)
    seen = visible.sum(-1)
    return float(np.mean((distances * visible).sum(-1)[seen > 0] / seen[seen > 0]))
