"""COCO's panoptic layout: a JSON file that lists each image's segments, and a PNG of them."""

from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.data.boxes.layouts import coco
from vit_jax.data.boxes.layouts.files import Files, left_out
from vit_jax.data.boxes.objects import Painted, Reading
from vit_jax.data.boxes.outlines import box_around, painted_numbers

LAYOUTS = "Segments come from COCO's panoptic JSON, with its folder of PNG files beside it."


def recognises(files: Files) -> bool:
    return bool(_candidates(files))


def read(files: Files) -> Reading | None:
    return coco.read_each(_candidates(files), files, Reading("COCO panoptic", []), _add)


def _candidates(files: Files) -> list[Path]:
    return [x for x in files.labels_in(".json", depth=2) if files.any_says([x], '"segments_info"')]


def _add(reading: Reading, content: Any, file: Path, split: str, files: Files) -> None:
    segments, labelled = [], set[str]()
    for image in content["annotations"]:
        picture = _picture(image["file_name"], file)
        labelled.add(coco.as_id(image["image_id"]))
        for each in image["segments_info"]:
            painted = Painted(picture, int(each["id"]))
            more = dict(segmentation=painted, bbox=each.get("bbox") or _box(painted))
            segments.append(each | more | {"image_id": image["image_id"]})
    unlabelled = [x["file_name"] for x in content["images"] if coco.as_id(x["id"]) not in labelled]
    reading.notes += left_out("Images without a list of segments, which are left out", unlabelled)
    images = [each for each in content["images"] if coco.as_id(each["id"]) in labelled]
    coco.add_images(
        reading, content | dict(annotations=segments, images=images), file, split, files
    )
    pictures = {each["segmentation"].file for each in segments}
    if lost := [each.file for each in reading.images if each.file in pictures]:
        raise UserError(f"The photo of the segments in {lost[0]} is not below {files.root}.")
    names = coco.names_in(content, file)
    for each in content["categories"]:
        if "isthing" not in each:
            raise UserError(f"The category {each['name']!r} of {file} needs isthing: 1 or 0.")
        if str(each["isthing"]).lower() not in ("1", "true"):
            reading.stuff.add(names[coco.as_id(each["id"])])


def _picture(name: str, listing: Path) -> str:
    """Not by a search, which could take a photo of the same name."""
    folders = listing.with_suffix(""), listing.parent.parent / listing.stem
    if not (found := next((x / name for x in folders if (x / name).is_file()), None)):
        raise UserError(f"{listing} lists the picture {name!r}, which is not in {folders[0]}.")
    return str(found)


def _box(painted: Painted) -> list[int]:
    if not (mask := painted_numbers(painted.file) == painted.number).any():
        raise UserError(f"No pixel of {painted.file} belongs to its segment {painted.number}.")
    x0, y0, x1, y1 = box_around(mask)
    return [x0, y0, x1 - x0, y1 - y0]
