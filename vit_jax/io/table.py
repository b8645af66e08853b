"""A table with a header, without what a spreadsheet has around it."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.io.cells import NO_VALUE, Row, read_rows

MOST_TITLE_ROWS = 10  # That may stand above a header.

_ERROR = re.compile(
    r"#(N/A|N/D|NV|NAME\?|NOM\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR|WERT|BEZUG|VALEUR)!)"
    r"|#¡(VALOR|REF|DIV/0)!|Err:5\d\d"
)
_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|totale|sum|summe|somme|suma|gesamt\w*|average|avg|mean|median|count|"
    r"min|max|mittelwert|moyenne)( (of \w+|result|general|count|score|label|rows|images))?[.:]?",
    re.I,
)
_MOST_SUMMARY_ROWS = 5


class NoColumn(UserError):
    """The message lists the columns that there are."""


def column_name(text: object) -> str:
    """Case, spaces and hyphens do not count."""
    return re.sub(r"[\s_-]+", "_", str(text).strip().lower())


def as_number(cell: str) -> float | None:
    """With a decimal point or comma. "1,000" could be either, and is none."""
    if "_" in cell or re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        return None
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclasses.dataclass(frozen=True)
class Table:
    """
    Attributes:
      header: as it is written. Without one, the columns are "1", "2" and so on.
      names: the `column_name` of each.
      rows: each has a cell for every column.
    """

    file: Path
    header: list[str]
    names: list[str]
    rows: list[Row]

    @classmethod
    def read(
        cls,
        file: Path,
        known: Collection[str],
        is_data: Callable[[list[str]], bool] = lambda _: False,
    ) -> "Table":
        """The header is the first row with a `known` name, or else with two cells.

        If that row `is_data`, there is none.
        """
        if not (rows := read_rows(file)[0]):
            raise UserError(f"{file} is empty.")
        top = [[*filter(str.strip, cells)] for _, cells in rows[:MOST_TITLE_ROWS]]
        wide = [n for n, cells in enumerate(top) if len(cells) > 1] or [0]
        if is_data(rows[wide[0]][1]):
            return cls.of(file, None, rows[wide[0] :])
        first = next((n for n in wide if any(column_name(x) in known for x in top[n])), wide[0])
        return cls.of(file, rows[first][1], rows[first + 1 :])

    @classmethod
    def of(
        cls, file: Path, header: Sequence[str] | None, rows: list[Row], *, is_whole: bool = False
    ) -> "Table":
        """With `is_whole`, a row that is short of cells is refused."""
        if not rows:
            raise UserError(f"{file} has a header but no rows.")
        width = max((n + 1 for n, x in enumerate(header or rows[0][1]) if x.strip()), default=1)
        shown = [x.strip() for x in header[:width]] if header else [*map(str, range(1, width + 1))]
        for line, cells in rows:
            if any(map(str.strip, cells[width:])) or (is_whole and len(cells) < width):
                raise UserError(
                    f"{file}, line {line} has {len(cells)} cell(s) where {width} are expected. In "
                    "a CSV, quote a value that holds the separator; in a TSV it cannot hold a tab."
                )
        # Spreadsheets leave out the separators before empty cells at a row's end.
        even = [(n, r if len(r) == width else (r + [""] * width)[:width]) for n, r in rows]
        names = [column_name(each) for each in shown]
        for _ in range(_MOST_SUMMARY_ROWS):
            if len(even) < 3 or not _sums_up(even[-1][1], even[:-1]):
                break
            log.info(f"{file}, line {even.pop()[0]} sums up the other rows, and is left out.")
        return cls(file, shown, names, even)

    def find(self, name: object) -> int | None:
        """The place of the column of that name, or of that number from 1."""
        name = column_name(name)
        if self.names.count(name) > 1:
            raise UserError(f"{self.file} has several columns named {name!r}. Keep one.")
        if name in self.names:
            return self.names.index(name)
        is_place = name.isdecimal() and len(name) < 9 and 0 < int(name) <= len(self.names)
        return int(name) - 1 if is_place else None

    def require(self, name: object, field: str) -> int:
        if (column := self.find(name)) is None:
            raise self.lacks(f"column {str(name)!r}", field)
        return column

    def lacks(self, what: str, field: str) -> NoColumn:
        return NoColumn(
            f"{self.file} has no {what}. Its columns are: "
            f"{a_few((name[:40] for name in self.header), 20)}. Choose with {field}; without a "
            "header, give numbers from 1."
        )

    def cells(self, column: int) -> list[str]:
        return [cells[column].strip() for _, cells in self.rows]

    def values(self, column: int) -> list[str]:
        """The cells of a column that is used, which must hold no spreadsheet's error."""
        cells = self.cells(column)
        for (line, _), cell in zip(self.rows, cells, strict=True):
            if cell.startswith(("#", "Err:")) and _ERROR.fullmatch(cell):
                has = "no value" if cell == NO_VALUE else f"the spreadsheet's error {cell}"
                raise UserError(
                    f"{self.file}, line {line} has {has} in the column {self.header[column]!r}. "
                    "Mend or remove that row."
                )
        return cells


def _sums_up(last: list[str], rows: list[Row]) -> bool:
    """Whether `last` holds only figures and a word such as "Total", or a column's very sum."""
    filled = {column: cell.strip() for column, cell in enumerate(last) if cell.strip()}
    figures = {n: x for n, x in filled.items() if re.fullmatch(r"[-\d., %]+|=\w+\(.*\)", x)}
    words = [cell for column, cell in filled.items() if column not in figures]
    if not figures or len(words) > 1:
        return False
    if words and _SUMMARY.fullmatch(words[0]):
        return True
    for column, cell in figures.items():
        if (total := as_number(cell) or 0) > 2 and len(rows) >= 5:
            above = [as_number(cells[column]) or 0 for _, cells in rows]
            if total > max(above) + 1 and math.isclose(total, sum(above), rel_tol=1e-6):
                return True
    return False
