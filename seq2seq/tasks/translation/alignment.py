"""Which source tokens the decoder looked at for each token that it wrote."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Alignment:
    """`weights` [target pieces, source pieces] are attention weights, averaged over the heads."""

    translation: str
    source: list[str]
    target: list[str]
    weights: np.ndarray

    def __repr__(self) -> str:
        return f"Alignment({self.translation!r}, {len(self.target)} x {len(self.source)} pieces)"

    def plot(self) -> "Figure":
        """A heat map; show it in a notebook, or call `savefig`."""
        from vit_jax.core.figures import new_figure

        rows, columns = self.weights.shape
        figure = new_figure(3 + 0.28 * columns, 2 + 0.28 * rows)
        axes = figure.subplots()
        image = axes.imshow(self.weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        # A dollar sign in a sentence is no formula.
        axes.set_xticks(range(columns), self.source, rotation=90, parse_math=False)
        axes.set_yticks(range(rows), self.target, parse_math=False)
        axes.set(xlabel="Source", ylabel="Translation")
        figure.colorbar(image, label="Attention weight", shrink=0.7)
        return figure
