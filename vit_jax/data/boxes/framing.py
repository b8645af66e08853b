"""From boxes as their files give them to boxes in the pixels of the upright image."""

import collections
from collections.abc import Mapping

import numpy as np

from vit_jax.core.errors import UserError, check_choice, settings_of
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.layouts.files import left_out
from vit_jax.data.boxes.objects import Labelled, Objects, Reading
from vit_jax.data.boxes.sizes import measure
from vit_jax.data.columns import Columns

FRAMES = ("upright", "stored")

_MOST_MISFITS = 0.3  # Beyond this share of boxes, the coordinates mean something else.
_EMPTY = "Boxes that have no area within their image, and are left out"
_CUT = "Boxes that reach past the edge, and are cut to it"
_TWICE = "Boxes that repeat another exactly, and are left out"
_IGNORED = "Crowds and difficult objects, which are neither trained on nor scored"


def frame(reading: Reading, index: Mapping[str, int], columns: Columns) -> list[Objects]:
    """`index` has the number of each class. What it changes, it adds to the reading's notes."""
    sizes = measure([image.file for image in reading.images]).tolist()
    chosen = _choose_frame(reading, sizes, columns)
    changes, misfits, found = collections.defaultdict[str, list[str]](list), list[Labelled](), []
    for image, (width, height, orientation) in zip(reading.images, sizes, strict=True):
        if not width:  # Unreadable, but its boxes are not at fault.
            width, height = (int(x) or 2**15 for x in image.size or (0, 0))
        orientation = (
            orientation
            if (_frame_of(image, width, height, orientation) or chosen) == "stored"
            else 1
        )
        drawn = np.array([height, width] if orientation > 4 else [width, height])
        given = np.array([each.box for each in image.entries], np.float64).reshape(-1, 4)
        given *= np.tile(drawn, 2) if image.relative else 1
        boxes = given.clip(0, np.tile(drawn, 2))
        areas, whole = ((x[:, 2:] - x[:, :2]).clip(0).prod(-1) for x in (boxes, given))
        firsts = {(x.name, *x.box): n for n, x in reversed([*enumerate(image.entries)])}
        kept = [n for n in sorted(firsts.values()) if areas[n]]
        entries = [image.entries[n] for n in kept]
        changes[_EMPTY] += [image.file] * int((areas == 0).sum())
        changes[_TWICE] += [image.file] * int((areas > 0).sum() - len(kept))
        changes[_CUT] += [image.file] * int(
            (np.abs(given - boxes)[kept].max(-1, initial=0) > 1).sum()
        )
        changes[_IGNORED] += [image.file for each in entries if each.ignored]
        misfits += [image] * int((areas <= np.maximum(0.75 * whole, 1)).sum())
        labels = np.array([index[each.name] for each in entries], np.int32)
        stated = np.array([x.area or areas[n] for n, x in zip(kept, entries, strict=True)])
        parts = labels, np.array([each.ignored for each in entries], bool), stated
        turned = _turned(boxes[kept], drawn, orientation).astype(np.float32)
        found.append(
            Objects((height, width), turned, *parts, _outlines(image, kept, drawn), orientation)
        )
    if len(misfits) > max(
        _MOST_MISFITS * (count := sum(len(x.entries) for x in reading.images)), 2
    ):
        raise UserError(
            f"{len(misfits):,} of the {count:,} boxes lie outside their image or are smaller than "
            f"a pixel, as in {misfits[0].source}. So their coordinates are not those of "
            f"{reading.layout}, or the images were resized after they were labelled."
        )
    reading.notes += [note for what, files in changes.items() for note in left_out(what, files)]
    return found


def _choose_frame(reading: Reading, sizes: list[list[int]], columns: Columns) -> str | None:
    """Some tools show a photo as its EXIF tag turns it, and others as it is stored."""
    pairs = [(x, size) for x, size in zip(reading.images, sizes, strict=True) if size[0]]
    told = [_frame_of(image, *size) for image, size in pairs]
    turned = (x for (x, size), own in zip(pairs, told, strict=True) if size[2] > 1 and not own)
    unsure, shown = [image for image in turned if image.entries], {*told} - {None}
    chosen = (
        columns.given.get("frame") or reading.frame or (shown.pop() if len(shown) == 1 else None)
    )
    if unsure and not (chosen := chosen or columns.usual.get("frame")):
        raise UserError(
            f"{unsure[0].file} is turned by its EXIF tag, and {unsure[0].source} does not tell "
            "whether its boxes are. Add --config.columns.frame=upright if they were drawn on the "
            "photo as a viewer shows it, or else =stored (for `evaluate`: --columns.frame). "
            "`vit-jax inspect --report` shows the result."
        )
    if chosen and (unsure or "frame" in columns.given):
        check_choice("columns.frame", chosen, FRAMES)
        reading.columns["frame"] = chosen
    return chosen


def _frame_of(image: Labelled, width: int, height: int, orientation: int) -> str | None:
    """What the size in the file of labels shows. It must be the image's, upright or stored."""
    if not (image.size and all(image.size)):
        return None
    is_sideways = orientation > 4 and width != height
    if image.size == (width, height):
        return "upright" if is_sideways else None
    if is_sideways and image.size == (height, width):
        return "stored"
    raise UserError(
        "{} says that {} is {:g}x{:g} (width x height), but it is {}x{}. If it was resized or "
        "turned after it was labelled, its boxes are wrong too.".format(
            image.source, image.file, *image.size, width, height
        )
    )


def _turned(boxes: np.ndarray, drawn: np.ndarray, orientation: int) -> np.ndarray:
    corners = boxes.reshape(-1, 2, 2)
    if orientation > 4:
        corners, drawn = corners[..., ::-1], drawn[::-1]
    mirrors = [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]
    return np.sort(np.where(mirrors, drawn - corners, corners), 1).reshape(-1, 4)


def _outlines(image: Labelled, kept: list[int], drawn: np.ndarray) -> list[object] | None:
    given = [image.entries[n].outline for n in kept]
    if image.relative:
        given = [own and [polygon * drawn for polygon in own] for own in given]
    size, where = (int(drawn[1]), int(drawn[0])), f"For {image.file}, {image.source}"
    with settings_of(image.source):
        found = [outlines.checked(each, size, where) for each in given]
    for n, entry in enumerate(image.entries[n] for n in kept):
        # COCO has some polygons of under three points, and an ignored object needs no mask.
        if not found[n] and (entry.outline or entry.ignored) and not image.relative:
            corners = np.clip(entry.box, 0, np.tile(drawn, 2))
            found[n] = [corners[[0, 1, 2, 1, 2, 3, 0, 3]]]
    return found if all(found) else None
