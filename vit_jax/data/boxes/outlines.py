"""Objects' masks, to and from COCO's polygons and run lengths."""

import functools
import warnings
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from vit_jax.core.errors import UserError
from vit_jax.data.boxes.objects import Objects, Painted
from vit_jax.data.image.decoding import TURNS, opened

# pycocotools' own arrays raise this with NumPy 2.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, "pycocotools")


def checked(outline: Any, size: tuple[int, int], where: str) -> Any:
    """None for one that is empty. pycocotools trusts its input, and would write past its arrays."""
    if not outline:
        return None
    if isinstance(outline, Painted):
        return outline
    if isinstance(outline, list):
        nested = outline if np.ndim(outline[0]) else [outline]
        polygons = [np.array(x, np.float32).ravel() for x in nested]
        if any(len(x) % 2 or not (np.abs(x) <= 4 * max(size)).all() for x in polygons):
            raise UserError(f"{where} has a polygon that is no list of x and y within its image.")
        return [x for x in polygons if len(x) >= 6] or None
    counts = outline["counts"]
    lengths = np.array(counts if isinstance(counts, list) else _lengths(counts), np.int64)
    if tuple(outline["size"]) != size or lengths.sum() != size[0] * size[1] or lengths.min() < 0:
        raise UserError(f"{where} has run lengths that do not fill its image of {size} pixels.")
    return coco_masks.frPyObjects(dict(size=size, counts=lengths.tolist()), *size)


def mask_of(objects: Objects, index: int) -> np.ndarray:
    """uint8 [H, W] of 0 and 1, upright."""
    assert objects.outlines is not None
    size = objects.size[::-1] if objects.orientation > 4 else objects.size
    if isinstance(outline := objects.outlines[index], list):
        outline = from_polygons(outline, size)
    mask = _painted(outline, size) if isinstance(outline, Painted) else coco_masks.decode(outline)
    turn = TURNS.get(objects.orientation)
    return mask if turn is None else np.asarray(Image.fromarray(mask).transpose(turn))


def from_polygons(polygons: list[np.ndarray], size: tuple[int, int]) -> Any:
    """Their union, as run lengths."""
    return coco_masks.merge(coco_masks.frPyObjects([x.tolist() for x in polygons], *size))


def box_around(mask: np.ndarray) -> list[int]:
    """(x0, y0, x1, y1), for a mask that is not empty."""
    rows, columns = np.nonzero(mask)
    return [int(x) for x in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def _painted(outline: Painted, size: tuple[int, int]) -> np.ndarray:
    if (numbers := painted_numbers(outline.file)).shape != size:
        raise UserError(
            f"{outline.file} has {numbers.shape} pixels (height, width), and its image {size}."
        )
    if not (mask := numbers == outline.number).any():
        raise UserError(f"No pixel of {outline.file} belongs to its segment {outline.number}.")
    return mask.astype(np.uint8)


@functools.lru_cache(32)  # An image's segments are read one after the other.
def painted_numbers(file: str) -> np.ndarray:
    """int32 [H, W]. A grey image holds the numbers themselves."""
    with opened(file) as stored:
        pixels = np.asarray(stored.convert("RGB") if stored.mode in ("P", "RGBA") else stored)
    return pixels @ np.array([1, 1 << 8, 1 << 16], np.int32) if pixels.ndim == 3 else pixels


def within_box(mask: np.ndarray, box: np.ndarray, side: int) -> np.ndarray:
    """uint8 [side, side] from 0 to 255: the part of `mask` in `box`."""
    picture, sides = Image.fromarray(mask * np.uint8(255)), (side, side)
    return np.asarray(picture.resize(sides, Image.Resampling.BILINEAR, tuple(box.tolist())))


def pasted(chances: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """bool [H, W], from the `chances` [h, w] that fill `box`."""
    mask, (rows, columns) = np.zeros(size, bool), chances.shape
    (x0, y0), (x1, y1) = np.ceil(box.reshape(2, 2) - 0.5).astype(int).clip(0, size[::-1])

    def mixer(side: int, start: int, stop: int, low: float, high: float) -> np.ndarray:
        places = (np.arange(start, stop) + 0.5 - low) / max(high - low, 1e-6) * side - 0.5
        return np.maximum(1 - np.abs(places.clip(0, side - 1)[:, None] - np.arange(side)), 0)

    down, across = mixer(rows, y0, y1, *box[1::2]), mixer(columns, x0, x1, *box[::2])
    mask[y0:y1, x0:x1] = down @ chances @ across.T >= 0.5
    return mask


def as_run_lengths(mask: np.ndarray) -> dict[str, Any]:
    """COCO's compressed form, as JSON data."""
    packed = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return dict(size=list(mask.shape), counts=packed["counts"].decode())


def from_run_lengths(outline: Any) -> np.ndarray:
    return coco_masks.decode(outline).astype(bool)


def _lengths(text: str) -> list[int]:
    """Each is in signed groups of 5 bits, and from the fourth on adds to the last but one."""
    lengths, value, shift = list[int](), 0, 0
    for code in (ord(each) - ord("0") for each in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code & 16) << shift - 4
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths
