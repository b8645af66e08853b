"""What a model's first weights have learned: its positions and its patch filters."""

import dataclasses

import numpy as np
from matplotlib.figure import Figure

from vit_jax.analysis.probing import backbone_of
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.core.trees import named_leaves
from vit_jax.layers.embeddings import sincos_2d
from vit_jax.tasks.common.pretrained import Pretrained


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PositionSimilarity(Result):
    """`similarity` [rows, columns, rows, columns] is the cosine between two patches' positions."""

    similarity: np.ndarray

    def summary(self) -> str:
        rows, columns = self.similarity.shape[:2]
        table = self.similarity.reshape(rows * columns, -1)
        steps = np.indices((rows, columns)).reshape(2, -1)
        apart = abs(steps[:, :, None] - steps[:, None]).sum(0)
        near, others = table[apart == 1].mean(), table[apart > 0].mean()
        return f"{rows}x{columns} patches; cosine {near:.2f} of neighbours, {others:.2f} of any two"

    def plot(self) -> Figure:
        """A tile for each patch, which shows its similarity to all."""
        rows, columns = self.similarity.shape[:2]
        figure = figures.new_figure(7, 6, f"{self.model}: similarity of the position embeddings")
        spaced = np.pad(self.similarity, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
        tiles = spaced.swapaxes(1, 2).reshape(rows * (rows + 1), -1)
        axes, extent = figure.subplots(), (-0.5, columns - 0.5, rows - 0.5, -0.5)
        shown = axes.imshow(tiles, vmin=-1, vmax=1, extent=extent, interpolation="nearest")
        axes.set(xlabel="Patch column", ylabel="Patch row", frame_on=False)
        axes.locator_params(integer=True)
        figure.colorbar(shown, label="Cosine similarity")
        return figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PatchFilters(Result):
    """`components` [count, h, w, C] have a length of 1, and each explains a share of `variance`."""

    components: np.ndarray
    variance: np.ndarray

    def summary(self) -> str:
        return f"{len(self.variance)} components hold {self.variance.sum():.0%} of the variance"

    def plot(self) -> Figure:
        title = f"{self.model}: principal components of the patch filters"
        figure, panels = figures.panels(len(self.variance), 7, 1.0, title, margin=0)
        for axes, component, share in zip(panels, self.components, self.variance, strict=True):
            shades = 0.5 + component / (2 * abs(component).max())
            axes.imshow(shades[..., 0] if shades.shape[-1] == 1 else shades, "gray", vmin=0, vmax=1)
            axes.set_title(f"{share:.1%}", size=9)
        figure.supxlabel("Above each: its share of the variance", size=10)
        return figure


def position_similarity(net: Pretrained) -> PositionSimilarity:
    """Of the positions in space, at the resolution that `net` was loaded with."""
    model, name = backbone_of(net), net.description.model
    leaves = named_leaves(net.variables).items()
    grids = [np.asarray(x) for n, x in leaves if n.endswith("/positions/grid") and x.ndim > 2]
    if getattr(model, "positions", None) == "sincos2d":
        resolution = net.description.preprocessing.resolution
        size = tuple(-(-side // model.strides[0]) for side in resolution)
        grids = [sincos_2d(size, model.width).reshape(*size, -1)]
    if not grids or grids[0].shape[-3:-1] == (1, 1):
        raise UserError(f"This {name} has no grid of position embeddings, as a ViT has.")
    grid = grids[0].reshape(-1, *grids[0].shape[-3:]).mean(0)  # ViViT has one for each moment.
    unit = grid / np.maximum(np.linalg.norm(grid, axis=-1, keepdims=True), 1e-12)
    return PositionSimilarity(name, np.tensordot(unit, unit, (-1, -1)))


def patch_filters(net: Pretrained, *, count: int = 28) -> PatchFilters:
    """The first principal components of the filters that read the pixels, in a CNN too."""
    checked("count", count, Count)
    name, leaves = net.description.model, named_leaves(net.variables)
    firsts = [each for each in leaves if each.endswith("/embedding/kernel")]
    kernel = leaves[max(firsts, key=len)] if firsts else None  # A stem's lies deeper.
    if kernel is None or kernel.ndim < 4:
        raise UserError(f"This {name} has no filters on patches of pixels.")
    shape = kernel.shape[-4:]
    kernel = np.asarray(kernel, np.float64).reshape(-1, *shape).sum(0)  # Over a tubelet's frames.
    filters = kernel.reshape(-1, shape[-1]).T
    _, lengths, components = np.linalg.svd(filters - filters.mean(0), full_matrices=False)
    variance = lengths**2 / (np.sum(lengths**2) or 1)
    return PatchFilters(name, components[:count].reshape(-1, *shape[:-1]), variance[:count])
