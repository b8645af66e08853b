"""What an evaluation adds to its report, beyond its scores."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

from vit_jax.data.image.decoding import Encoded
from vit_jax.io.page import Page

MOST_SHOWN = 48  # Of the worst examples.

_FORMULA = re.compile(r"(?![+-]?[0-9.]+\Z)(\s*[=+@-]|[\t\r])")


class Findings:
    """A predictor's `evaluate` fills it in.

    Attributes:
      rows: a dict for each example. They become `predictions.csv`.
      page: the page below the scores. Add to it with `heading(text)`, `text(paragraph)`,
        `table(header, rows)`, `picture(jpeg, caption)` and `chart(png, about)`.
    """

    def __init__(self) -> None:
        self.rows: list[Mapping[str, Any]] = []
        self.page = Page("")

    def to_csv(self) -> bytes:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(map(_cell, names := list(self.rows[0])))
        writer.writerows([_cell(row[name]) for name in names] for row in self.rows)
        return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the mark.


def name_of(item: Any, place: int) -> str:
    """What a report calls an input."""
    if isinstance(item, Encoded):
        return item.name
    return item if isinstance(item, str) else f"example {place + 1}"


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
