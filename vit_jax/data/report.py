"""The page of `inspect --report`. It has no script, and needs no network."""

import base64
import itertools
from collections.abc import Iterable, Iterator
from html import escape

from vit_jax.core.errors import printable
from vit_jax.data.summary import Inspection, Sample, split_in_words

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Data set</title>
<style>
body { font-family: sans-serif; margin: 2em; max-width: 70em }
td, th { padding: 0.2em 1em; text-align: right } td:first-child, th:first-child { text-align: left }
figure { display: inline-block; margin: 0.4em; max-width: 20em; vertical-align: top }
figcaption { font-size: small; overflow-wrap: anywhere }
</style>"""  # noqa: E501


def page(found: Inspection) -> bytes:
    return "\n".join(_parts(found)).encode()


def _parts(found: Inspection) -> Iterator[str]:
    yield _HEAD
    yield _tag("h1", found.summary.name)
    yield from (_tag("p", line) for line in found.summary.lines())
    yield from (_tag("p", f"{name}: {split_in_words(x)}") for name, x in found.splits.items())
    if classes := found.summary.classes:
        yield "<table>" + _row("th", ["Class", *found.splits])
        for name in classes:
            yield _row("td", [name, *(x["classes"].get(name, "") for x in found.splits.values())])
        yield "</table>"
    yield _tag("h2", f"{len(found.unreadable):,} unreadable")
    yield from (_tag("p", error) for error in found.unreadable)
    for (split, label), samples in itertools.groupby(found.samples, lambda sample: sample[:2]):
        yield _tag("h2", f"{split}: {label}" if label else split)
        yield from map(_figure, samples)


def _figure(sample: Sample) -> str:
    data = base64.b64encode(sample.picture or b"").decode()
    picture = f'<img alt="" src="data:image/jpeg;base64,{data}">' if data else ""
    return f"<figure>{picture}{_tag('figcaption', sample.text)}</figure>"


def _row(kind: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(_tag(kind, cell) for cell in cells)}</tr>"


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(printable(str(text)))}</{name}>"
