"""From boxes as their files give them to boxes in the pixels of the upright image."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, check_choice, settings_of
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.layouts.files import left_out
from vit_jax.data.boxes.objects import Entry, Labelled, Objects, Reading
from vit_jax.data.boxes.sizes import measure
from vit_jax.data.columns import Columns

FRAMES = ("upright", "stored")

_MOST_MISFITS = 0.3  # Beyond this share of boxes, the coordinates mean something else.
_MISFIT = "Boxes that lie mostly outside, or are smaller than a pixel"
_EMPTY = "Boxes that have no area within their image, and are left out"
_CUT = "Boxes that reach past the edge, and are cut to it"
_TWICE = "Boxes that repeat another exactly, and are left out"
_IGNORED = "Crowds and difficult objects, which are neither trained on nor scored"


def frame(reading: Reading, index: Mapping[str, int], columns: Columns) -> list[Objects]:
    """`index` has the number of each class. What it changes, it adds to the reading's notes."""
    sizes = measure([image.file for image in reading.images]).tolist()
    chosen, found = _choose_frame(reading, sizes, columns), []
    cases = collections.defaultdict[str, list[Labelled]](list)
    for image, (width, height, orientation) in zip(reading.images, sizes, strict=True):
        if not width:  # Unreadable, but its boxes are not at fault.
            width, height = (int(x) or 2**15 for x in image.size or (0, 0))
        is_stored = (_frame_of(image, width, height, orientation) or chosen) == "stored"
        objects, counts = _objects(image, (height, width), orientation if is_stored else 1, index)
        found.append(objects)
        for case, count in counts.items():
            cases[case] += [image] * int(count)
    misfits, count = cases.pop(_MISFIT, []), sum(len(x.entries) for x in reading.images)
    if len(misfits) > max(_MOST_MISFITS * count, 2):
        raise UserError(
            f"{len(misfits):,} of the {count:,} boxes lie outside their image or are smaller than "
            f"a pixel, as in {misfits[0].source}. So their coordinates are not those of "
            f"{reading.layout}, or the images were resized after they were labelled."
        )
    for case, images in cases.items():
        reading.notes += left_out(case, [image.file for image in images])
    return found


def _objects(
    image: Labelled, size: tuple[int, int], orientation: int, index: Mapping[str, int]
) -> tuple[Objects, dict[str, Any]]:
    """And how many of its boxes fall under each case."""
    drawn = np.array(size if orientation > 4 else size[::-1])  # The width and the height.
    given = np.array([each.box for each in image.entries], np.float64).reshape(-1, 4)
    given *= np.tile(drawn, 2) if image.relative else 1
    boxes = given.clip(0, np.tile(drawn, 2))
    areas, whole = ((x[:, 2:] - x[:, :2]).clip(0).prod(-1) for x in (boxes, given))
    firsts = {(x.name, *x.box): n for n, x in reversed([*enumerate(image.entries)])}
    kept = [n for n in sorted(firsts.values()) if areas[n]]
    objects = Objects(
        size,
        _turned(boxes[kept], drawn, orientation).astype(np.float32),
        np.array([index[image.entries[n].name] for n in kept], np.int32),
        np.array([image.entries[n].ignored for n in kept], bool),
        np.array([image.entries[n].area or areas[n] for n in kept]),
        _outlines(image, {n: boxes[n] for n in kept}, drawn),
        orientation,
    )
    return objects, {
        _EMPTY: (areas == 0).sum(),
        _TWICE: (areas > 0).sum() - len(kept),
        _CUT: (np.abs(given - boxes)[kept] > 1).any(-1).sum(),
        _IGNORED: objects.ignored.sum(),
        _MISFIT: (areas <= np.maximum(0.75 * whole, 1)).sum(),
    }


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


def _outlines(image: Labelled, boxes: Mapping[int, Any], drawn: np.ndarray) -> list[Any] | None:
    size, where = (int(drawn[1]), int(drawn[0])), f"For {image.file}, {image.source}"

    def outline(entry: Entry, box: np.ndarray) -> Any:
        given = entry.outline
        if given and image.relative:
            given = [polygon * drawn for polygon in given]
        with settings_of(image.source):
            found = outlines.checked(given, size, where)
        # COCO has some polygons of under three points, and an ignored object needs no mask.
        is_its_box = not found and (entry.ignored or any(map(np.size, given or ())))
        return [box[[0, 1, 2, 1, 2, 3, 0, 3]]] if is_its_box else found

    found = [outline(image.entries[n], box) for n, box in boxes.items()]
    return found if all(found) else None
