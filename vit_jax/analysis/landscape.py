"""The loss on a plane through the weights, along filter-normalised directions (Li et al., 2018)."""

import dataclasses
from typing import Annotated, Any

import jax
import numpy as np
from matplotlib.figure import Figure
from pydantic import Field

from vit_jax.analysis import samples
from vit_jax.analysis.probing import summed_loss
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Number, Whole, checked
from vit_jax.core.trees import Variables, path_name
from vit_jax.data.loader import Batch
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.training.optim.optimizers import input_axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LossLandscape(Result):
    """`losses[i, j]` is at `offsets[i]` along one direction and `offsets[j]` along the other."""

    count: int
    offsets: np.ndarray
    losses: np.ndarray

    def summary(self) -> str:
        centre = self.losses[len(self.offsets) // 2, len(self.offsets) // 2]
        return f"a loss of {centre:.3g} at the weights, and up to {np.nanmax(self.losses):.3g}"

    def plot(self, highest: float | None = None) -> Figure:
        """`highest` fixes the top of the scale, so that two figures can be compared."""
        figure = figures.new_figure(9.5, 4.2, f"{self.model}: loss on {self.count} examples")
        highest = highest or float(np.nanmax(self.losses)) or 1
        x, y = np.meshgrid(self.offsets, self.offsets, indexing="ij")
        labels = dict(xlabel="First direction", ylabel="Second direction")
        solid: Any = figure.add_subplot(1, 2, 1, projection="3d")
        clipped = self.losses.clip(max=highest)
        solid.plot_surface(x, y, clipped, cmap="viridis", vmin=0, vmax=highest)
        solid.set(**labels, zlabel="Loss", zlim=(0, highest))
        solid.set_box_aspect(None, zoom=0.88)
        solid.locator_params(nbins=4)
        flat = figure.add_subplot(1, 2, 2, aspect="equal", **labels)
        shown = flat.contourf(x, y, self.losses, np.linspace(0, highest, 21), extend="max")
        flat.plot(0, 0, "w+")
        flat.locator_params(nbins=4)
        figure.colorbar(shown, label="Loss", format="%.2g")
        return figure


def loss_landscape(
    net: Pretrained,
    examples: samples.Given,
    *,
    points: int = 11,
    span: float = 1.0,
    seed: int = 0,
    count: int | None = 64,
    split: str | None = None,
    batch: int | None = None,
) -> LossLandscape:
    """The mean loss, by default on the train split, at `points` x `points` places.

    They reach from -`span` to `span`, where 1 moves each filter by its own length.
    """
    checked("points", points, Annotated[Count, Field(ge=3)])
    checked("span", span, Annotated[Number, Field(gt=0)])
    checked("seed", seed, Whole)
    if points % 2 == 0:
        raise UserError(f"points must be odd, so that one is at the weights, unlike {points}.")
    sample = samples.labelled(net, examples, count, split, trained_on=True)
    rng = np.random.default_rng(seed)
    directions = jax.device_put([direction(net.variables["params"], rng) for _ in range(2)])

    @jit_exact
    def loss(variables: Variables, directions: Any, place: Any, batch: Batch) -> jax.Array:
        params = variables["params"]
        moved = jax.tree.map(lambda w, a, b: w + place[0] * a + place[1] * b, params, *directions)
        return summed_loss(net, moved, variables, batch)

    offsets, losses = np.linspace(-span, span, points), np.zeros((points, points))
    batch = samples.usual_batch(batch)
    turns = ((x, at) for x in sample.batches(net, batch=batch) for at in np.ndindex(losses.shape))
    checked("batch", batch, Count)
    for each, at in hosts.progress(turns, "Losses", -(-len(sample) // batch) * losses.size):
        losses[at] += float(loss(net.variables, directions, np.float32(offsets[[*at]]), each))
    return LossLandscape(net.description.model, len(sample), offsets, losses / len(sample))


def direction(params: Any, rng: np.random.Generator) -> Any:
    """Random, with each filter as long as the weights' own. Only kernels move."""

    def draw(path: tuple[Any, ...], weights: Any) -> np.ndarray:
        if not (name := path_name(path)).endswith("kernel"):
            return np.zeros(weights.shape, np.float32)
        noise, axes = rng.standard_normal(weights.shape, np.float32), input_axes(name, weights.ndim)
        own, drawn = (np.square(x).sum(axes, keepdims=True) for x in (np.asarray(weights), noise))
        return noise * np.sqrt(own / drawn)

    return jax.tree.map_with_path(draw, params)
