"""Which source tokens the decoder looked at for each token that it wrote."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Alignment:
    """`weights` [target pieces, source pieces] are attention weights, averaged over the heads."""

    translation: str
    source: list[str]
    target: list[str]
    weights: np.ndarray

    def plot(self) -> "Figure":
        """A heat map; show it in a notebook, or call `savefig`."""
        from matplotlib.figure import Figure

        rows, columns = self.weights.shape
        figure = Figure(figsize=(3 + 0.28 * columns, 2 + 0.28 * rows), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(self.weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        # A dollar sign in a sentence is no formula.
        axes.set_xticks(range(columns), self.source, rotation=90, parse_math=False)
        axes.set_yticks(range(rows), self.target, parse_math=False)
        axes.set(xlabel="Source", ylabel="Translation")
        figure.colorbar(image, label="Attention weight", shrink=0.7)
        return figure
