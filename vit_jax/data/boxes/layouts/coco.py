"""COCO's JSON, as COCO itself, CVAT, Roboflow, Label Studio and FiftyOne lay it out."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.data.boxes.layouts.files import Files
from vit_jax.data.boxes.objects import Entry, Labelled, Reading, numbers
from vit_jax.data.media import IMAGES
from vit_jax.data.names import class_name, mentions_masks, split_within
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.io import limits
from vit_jax.io.files import parse_json

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)_")


def recognises(files: Files) -> bool:
    return files.any_says(_candidates(files), r'"category_id"')


def read(files: Files) -> Reading | None:
    return read_each(_candidates(files), files, Reading("COCO", []), add_images)


def read_each(
    candidates: Iterable[Path], files: Files, reading: Reading, add: Callable[..., None]
) -> Reading | None:
    """`add` takes the arguments of `add_images`, for each file that is laid out as COCO's."""
    sources = dict[str, list[Path]]()
    for file in candidates:
        content = parse_json(file, limits.LABEL_BYTES)
        if isinstance(content, dict) and {"annotations", "categories"} <= content.keys():
            words = file.stem, *reversed(files.find.folders_of(str(file)))
            split = next(filter(None, (split_within(x)[0] for x in words)), "all")
            sources.setdefault(split, []).append(file)
            with settings_of(file):
                add(reading, content, file, split, files)
    found = [file for each in sources.values() for file in each]
    if len(found) > len(sources) or (found[1:] and "all" in sources):
        raise UserError(
            f"{files.root} has several files of boxes: {a_few(found)}. Name one as the data set."
        )
    if [*sources] == ["all"] or files.columns.is_unsplit:
        splits = files.splits_of([each.file for each in reading.images], {})
        reading.images = [x._replace(split=k) for x, k in zip(reading.images, splits, strict=True)]
    return reading if found else None


def _candidates(files: Files) -> list[Path]:
    found = files.labels_in(".json", depth=2)
    return [file for file in found if files.named or not _OTHER_TASKS.match(file.name)]


def add_images(reading: Reading, content: Any, file: Path, split: str, files: Files) -> None:
    if "images" not in content and "videos" in content:
        raise UserError(f"{file} lists videos. Train on them with --config=detect:video.")
    names, images = names_in(content, file), by_id(content["images"], "images", file)
    entries, used = {key: list[Entry]() for key in images}, set[str]()
    for number, each in enumerate(content["annotations"], 1):
        where = f"Annotation {number:,} of {file}"
        if "segments_info" in each:
            raise UserError(f"{file} lists segments. Train on them with --config=detect:panoptic.")
        image, category = as_id(each["image_id"]), as_id(each["category_id"])
        if image not in images or category not in names:
            kind, key = ("image", image) if image not in images else ("category", category)
            raise UserError(f"{where} has the {kind}_id {key}, which the file does not list.")
        if len(each.get("bbox") or ()) != 4:
            raise UserError(f"{where} needs a bbox of four numbers: x, y, width and height.")
        x, y, width, height = numbers(each["bbox"], where)
        is_crowd = any(str(each.get(key)).lower() in ("1", "true") for key in ("iscrowd", "ignore"))
        more = is_crowd, each.get("segmentation"), float(each.get("area") or 0) or None
        entries[image].append(Entry(names[category], (x, y, x + width, y + height), *more))
        used.add(category)
    # Roboflow lists a parent of all classes first, which may have the name of one.
    for key in sorted(names, key=lambda key: (key not in used, int(key))):
        if key in used or names[key] not in reading.classes:
            reading.classes.setdefault(names[key], int(key))
    if split == "test" and not used:
        reading.notes.append(f"{file.name} has no objects, so its labels count as withheld.")
        return
    # A folder of annotations may hold masks with the names of the photos.
    beside = files.find if mentions_masks(file.parent.name) else Finder(file.parent, IMAGES)
    for key, image in images.items():
        name = str(image.get("file_name") or image["coco_url"])
        # Some tools write the path that the image had on their own server.
        tries = ((x, y) for y in (name, re.split(r"[/\\]", name)[-1]) for x in (beside, files.find))
        found = filter(None, (find(x, file, split) for find, x in tries))
        if not (path := next((x for x in found if not _is_mask(x, name, files)), None)):
            raise UserError(f"{file} lists the image {name!r}, which is not below {files.root}.")
        size = float(image.get("width") or 0), float(image.get("height") or 0)
        reading.images.append(Labelled(path, split, entries[key], str(file), size))


def _is_mask(path: str, name: str, files: Files) -> bool:
    """Where a photo is missing, the search for its name may find its mask."""
    folders = files.find.folders_of(path)
    is_among_masks = any(mentions_masks(x) or "panoptic" in x.lower() for x in folders)
    return is_among_masks and path.lower().endswith(".png") and not name.lower().endswith(".png")


def names_in(content: Any, file: Path) -> dict[str, str]:
    """Of the categories, by their ids."""
    listed = by_id(content["categories"], "categories", file)
    return {k: class_name(str("" if x["name"] is None else x["name"])) for k, x in listed.items()}


def as_id(value: Any) -> str:
    """7, "7" and 7.0 are one."""
    return str(value).removesuffix(".0")


def by_id(rows: Any, what: str, file: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for row in rows:
        if found.setdefault(as_id(row["id"]), row) != row:
            raise UserError(f"Two {what} of {file} have the id {row['id']}. Give each its own.")
    return found
