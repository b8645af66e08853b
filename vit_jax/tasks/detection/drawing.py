"""Boxes and masks on pictures."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.objects import Objects
from vit_jax.tasks.common.pictures import distinct_colours, label_font

_LEAST_SIDE = 480  # A smaller picture is enlarged, so that its labels can be read.
_LONGEST_NAME = 28
_OPACITY = 110


class Mark(NamedTuple):
    box: Sequence[float]
    text: str
    colour: Any
    mask: np.ndarray | None = None


def marked(picture: Image.Image, marks: Iterable[Mark], *, enlarge: bool = False) -> Image.Image:
    """The first marks lie on top."""
    picture, marks = picture.convert("RGB"), [*marks][::-1]
    for mark in (each for each in marks if each.mask is not None):
        picture.paste(mark.colour, mask=Image.fromarray(np.uint8(_OPACITY) * mark.mask))  # type: ignore[operator]
    scale = max(_LEAST_SIDE / max(picture.size), 1) if enlarge else 1
    picture = picture.resize([round(side * scale) for side in picture.size])
    pen, font = ImageDraw.Draw(picture), label_font(size := max(max(picture.size) // 50, 9))
    for box, _, colour, _ in marks:
        pen.rectangle([scale * float(x) for x in box], outline=colour, width=max(size // 5, 1))
    for box, text, colour, _ in (each for each in marks if each.text):
        length, height = font.getlength(text) + 4, 1.25 * size
        x, y = max(min(scale * box[0], picture.width - length), 0), max(scale * box[1] - height, 0)
        pen.rectangle((x, y, x + length, y + height), colour)
        is_light = np.dot(colour, (0.3, 0.6, 0.1)) > 140
        pen.text((x + 2, y), text, "black" if is_light else "white", font)
    return picture


def with_found(picture: Image.Image, objects: Iterable[Mapping[str, Any]]) -> Image.Image:
    """`objects` are those of a prediction."""

    def mark(each: Mapping[str, Any]) -> Mark:
        mask = outlines.from_run_lengths(each["mask"]) if "mask" in each else None
        text = f"{short(each['label'])} {each['score']:.2f}"
        return Mark(each["box"], text, _colour(each["index"]), mask)

    return marked(picture, map(mark, objects))


def with_labels(picture: Image.Image, objects: Objects, names: Sequence[str]) -> Image.Image:
    def mark(n: int, label: int) -> Mark:
        mask = outlines.mask_of(objects, n) if objects.outlines else None
        text = short(names[label]) + " (ignored)" * bool(objects.ignored[n])
        return Mark(objects.boxes[n], text, _colour(label), mask)

    return marked(picture, (mark(*each) for each in enumerate(objects.labels)), enlarge=True)


def short(name: str) -> str:
    return " ".join(name.split())[:_LONGEST_NAME]


def _colour(label: int) -> tuple[int, ...]:
    return tuple(distinct_colours(label + 1)[label].tolist())
