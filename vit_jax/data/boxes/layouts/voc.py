"""Pascal VOC's XML: a file for each image, in `Annotations/` or beside the image."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.boxes.layouts.files import Files, left_out, split_lists
from vit_jax.data.boxes.objects import Entry, Labelled, Reading, numbers
from vit_jax.data.names import class_name
from vit_jax.io.table import as_number
from vit_jax.io.text_files import read_text

_SIDES = ("xmin", "ymin", "xmax", "ymax")


def recognises(files: Files) -> bool:
    return files.any_says(files.labels_in(".xml", depth=4), r"<annotation[\s>]")


def read(files: Files) -> Reading | None:
    images = [x for file in files.labels_in(".xml", depth=4) if (x := _read(file, files))]
    if not images:
        return None
    corners = np.array([entry.box for image in images for entry in image.entries]).reshape(-1, 4)
    # VOC counts whole pixels from 1. A tool that writes a 0 or a fraction counts edges from 0.
    if (corners >= 1).all() and (corners == corners.round()).all():
        images = [x._replace(entries=[*map(_from_one, x.entries)]) for x in images]
    lists = [
        x for x in files.ending_in(".txt") if x.parent.name == "Main" or x.parent == files.root
    ]
    splits = files.splits_of([each.file for each in images], split_lists(lists))
    images = [x._replace(split=split) for x, split in zip(images, splits, strict=True)]
    unlabelled = sorted({*files.images} - {each.file for each in images}) * (not files.named)
    notes = left_out("Images that have no XML file, and are left out", unlabelled)
    return Reading("Pascal VOC", images, notes=notes)


def _read(file: Path, files: Files) -> Labelled | None:
    try:
        text = read_text(file).strip()
        if "<!ENTITY" in text:
            raise ElementTree.ParseError("it defines entities, which no labelling tool does")
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise UserError(f"Cannot read {file} as XML: {error}.") from error
    if root.tag != "annotation":
        return None
    # The name inside is often that of the image before it was renamed.
    stated = root.findtext("filename", "").strip()
    if not (image := files.image_for(file) or files.find(stated, file)):
        raise UserError(f"{file} has no image of its name below {files.root}.")
    entries = []
    for number, each in enumerate(root.findall("object"), 1):
        where = f"Object {number} of {file}"
        if each.find("bndbox") is None:
            raise UserError(f"{where} has no bndbox. Only upright boxes can be read.")
        box = numbers([each.findtext(f"bndbox/{side}", "") for side in _SIDES], where)
        is_hard = each.findtext("difficult", "").strip().lower() in ("1", "true")
        entries.append(Entry(class_name(each.findtext("name", "")), box, is_hard))
    width, height = (as_number(root.findtext(f"size/{x}", "").strip()) for x in ("width", "height"))
    return Labelled(image, "", entries, str(file), (width or 0, height or 0))


def _from_one(entry: Entry) -> Entry:
    """Corners that coincide come from a stray click, and stay without an area."""
    x0, y0, x1, y1 = entry.box
    return entry._replace(box=(x0 - (x1 > x0), y0 - (y1 > y0), x1, y1))
