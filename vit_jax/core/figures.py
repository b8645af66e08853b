"""Figures that need no pyplot, and so no display, and that a notebook shows all the same."""

import io
from typing import Any

from matplotlib.figure import Figure


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        return as_png(self)


def new_figure(width: float, height: float, title: str = "") -> Figure:
    """In inches."""
    figure = _Shown(figsize=(width, height), layout="constrained")
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def panels(
    count: int, columns: int, side: float, title: str, margin: float = 0.8
) -> tuple[Figure, list[Any]]:
    """A figure of so many bare squares, row by row. `margin` leaves room for a colour bar."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = new_figure(max(columns * side + margin, 6.5), rows * (side + 0.25) + 0.5, title)
    every = figure.subplots(rows, columns, squeeze=False).ravel().tolist()
    for axes in every:
        axes.set_axis_off()
    return figure, every[:count]


def as_png(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png")
    return data.getvalue()
