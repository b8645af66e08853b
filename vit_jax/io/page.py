"""A report as one HTML page. It has no script and needs no network, and all text stays text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from vit_jax.core.errors import printable

FILE = "index.html"

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font-family: sans-serif; margin: 2em; max-width: 75em; line-height: 1.4 }
h2 { margin-top: 1.6em } h1, p, td, figcaption { overflow-wrap: anywhere }
.table { overflow: auto; max-height: 36em; width: fit-content; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: 0.2em 0.7em; text-align: right; border-bottom: 1px solid #ddd }
td { white-space: nowrap } th { position: sticky; top: 0; background: white }
.words { text-align: left } td.words { white-space: normal; overflow-wrap: break-word }
figure { display: inline-block; margin: 0.5em; vertical-align: top; width: min-content }
figcaption { font-size: small; min-width: 12em } .chart { max-width: 100% }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._title, self._parts = title, list[str]()

    def heading(self, text: str) -> None:
        self._parts.append(_tag("h2", text))

    def text(self, *paragraphs: str) -> None:
        self._parts += (_tag("p", each) for each in paragraphs)

    def table(
        self,
        header: Sequence[object],
        rows: Iterable[Sequence[object]],
        words: int = 1,
        shades: Sequence[Sequence[float]] | None = None,
    ) -> None:
        """The first `words` columns hold text. `shades` tints each of the other cells, 0 to 1."""

        def cell(kind: str, text: object, row: int, column: int) -> str:
            if column < words:
                return _tag(kind, text, ' class="words"')
            shade = shades[row][column - words] if shades and kind == "td" else 0
            return _tag(
                kind, text, f' style="background: rgba(60,140,230,{shade:.2f})"' * (shade > 0)
            )

        lines = [[cell("th", text, 0, n) for n, text in enumerate(header)]]
        lines += ([cell("td", x, m, n) for n, x in enumerate(row)] for m, row in enumerate(rows))
        body = "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines)
        self._parts.append(f'<div class="table"><table>{body}</table></div>')

    def picture(self, jpeg: bytes | None, *caption: str) -> None:
        """Pictures that follow each other stand side by side."""
        image = f'<img alt="" src="{_address(jpeg, "jpeg")}">' if jpeg else ""
        lines = "".join(_tag("div", line) for line in caption)
        self._parts.append(f"<figure>{image}<figcaption>{lines}</figcaption></figure>")

    def chart(self, png: bytes, about: str) -> None:
        self._parts.append(
            f'<img class="chart" alt="{escape(about)}" src="{_address(png, "png")}">'
        )

    def extend(self, other: "Page") -> None:
        self._parts += other._parts

    def fragment(self) -> str:
        """Without the title and the style, for a notebook."""
        return "\n".join(self._parts)

    def to_bytes(self) -> bytes:
        head = (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            f"{_tag('title', self._title)}<style>{_STYLE}</style>{_tag('h1', self._title)}\n"
        )
        return (head + self.fragment()).encode()


def _address(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _tag(name: str, text: object, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(printable(str(text)))}</{name}>"
