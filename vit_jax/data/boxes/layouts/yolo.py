"""YOLO's text: a file for each image, with a class and a box or a polygon on each line."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from vit_jax.core.errors import UserError, a_few, first_line, settings_of
from vit_jax.data.boxes.layouts.files import Files, left_out, listed_in, split_lists
from vit_jax.data.boxes.objects import Entry, Labelled, Reading, numbers, to_corners
from vit_jax.data.names import class_name, split_name
from vit_jax.data.sources.class_lists import read_classes
from vit_jax.io.files import size_of
from vit_jax.io.text_files import read_text

_LINE = r"(?m)^[^\w.]*[0-9]+(\.0*)?([ \t,]+[-+.,0-9eE]+){4}"


def recognises(files: Files) -> bool:
    if files.named and not files.labels_in(".yaml", ".yml", depth=0):
        return False
    filled = (x for x in files.ending_in(".txt") if size_of(x) and files.image_for(x))
    return files.any_says(filled, _LINE)


def read(files: Files) -> Reading:
    texts = files.ending_in(".txt")
    paired = {file: image for file in texts if (image := files.image_for(file))}
    settings, labels = _settings(files), dict[str, Path]()
    for file, image in paired.items():
        if labels.setdefault(image, file) != file:
            raise UserError(f"{labels[image]} and {file} both hold the boxes of {image}. Keep one.")
    names = _names(settings, files)
    with settings_of(f"The YAML file of {files.root}"):
        lists = _split_lists(settings, files)
    lists = lists or split_lists(x for x in texts if x.parent == files.root)
    images = []
    for image, split in zip(files.images, files.splits_of(files.images, lists), strict=True):
        entries = _entries(labels[image], names, "kpt_shape" in settings) if image in labels else []
        images.append(Labelled(image, split, entries, str(labels.get(image)), relative=True))
    unlabelled = {x.split for x in images} - {x.split for x in images if x.file in labels} - {""}
    notes = left_out("Splits that have no labels at all, and are left out", sorted(unlabelled))
    images = [each for each in images if each.split not in unlabelled]
    bare = [each.file for each in images if each.file not in labels]
    notes += left_out("Images that have no text file, and so no objects", bare)
    folders = {file.parent for file in paired}
    others = (x for x in texts if x.parent in folders and x not in paired)
    strays = [x for x in others if files.any_says([x], _LINE)]
    notes += left_out("Text files that have no image, and are left out", strays)
    classes = {name: number for number, name in names.items()}
    return Reading("YOLO", images, classes, notes, frame="upright")


def _entries(file: Path, names: dict[int, str], has_keypoints: bool) -> list[Entry]:
    entries = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not (cells := line.replace("\ufeff", "").split()):
            continue
        where = f"{file}, line {number}"
        cells = re.split(r"\s*,\s*", line.strip()) if len(cells) == 1 or ", " in line else cells
        label, *values = numbers(
            [x.replace(",", ".") for x in cells[: 5 if has_keypoints else None]], where
        )
        if len(values) < 4 or len(values) % 2:
            raise UserError(
                f"{where} has {len(cells)} value(s). It needs a class and then the centre's x and "
                "y, the width and the height; or a class and the points of a polygon."
            )
        if max(values) > 2:
            raise UserError(f"{where} has {max(values):g}, but YOLO's values run from 0 to 1.")
        if label < 0 or label % 1 or (names and label not in names):
            known = f" Its list has {len(names)}, counted from 0." * bool(names)
            raise UserError(f"{where} has the class {label:g}, which the data set lacks.{known}")
        name, points = names.get(int(label), str(int(label))), np.reshape(values, (-1, 2))
        if len(points) == 2:
            entries.append(Entry(name, to_corners(points.ravel(), "cxcywh").tolist()))
        else:
            entries.append(Entry(name, [*points.min(0), *points.max(0)], outline=[points]))
    return entries


def _settings(files: Files) -> dict[str, Any]:
    found: dict[Path, Any] = {}
    for file in files.labels_in(".yaml", ".yml", depth=0):
        try:  # This loader makes nothing but text, so a class may be called "no".
            content = yaml.load(read_text(file), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split()) or first_line(error)
            raise UserError(f"Cannot read {file} as YAML: {cause[:200]}") from error
        found |= {file: content} if isinstance(content, dict) and "names" in content else {}
    if len(found) > 1:
        raise UserError(f"Each of {a_few(found)} names the classes. Name one as the data set.")
    return next(iter(found.values()), {})


def _names(settings: dict[str, Any], files: Files) -> dict[int, str]:
    if not settings:
        listed = (
            x for x in files.ending_in(".txt", ".names", ".labels", depth=2) if _lists_classes(x)
        )
        if len(lists := {tuple(read_classes(file).names) for file in listed}) > 1:
            raise UserError(f"The lists of classes below {files.root} differ. Keep one.")
        return dict(enumerate(next(iter(lists), ())))
    names = settings["names"]
    with settings_of(f"The YAML file of {files.root}"):
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(number): class_name(name) for number, name in pairs}


def _lists_classes(file: Path) -> bool:
    return file.suffix != ".txt" or file.stem.lower() in ("classes", "class_names", "labels")


def _split_lists(settings: dict[str, Any], files: Files) -> dict[str, list[str]]:
    """The paths in it are often another machine's, so the longest end that exists here counts."""
    lists: dict[str, list[str]] = {}
    for key, given in settings.items():
        for path in (given if isinstance(given, list) else [given]) if split_name(key) else ():
            parts = [x for x in re.split(r"[/\\]", path) if x not in ("", ".", "..")]
            ends = (files.root.joinpath(*parts[n:]) for n in range(len(parts)))
            if (end := next((each for each in ends if each.exists()), None)) is not None:
                below = [x for x in files.images if x.startswith(f"{end}{os.sep}")]
                names = [x.removeprefix(f"{files.root}{os.sep}") for x in below]
                names = names if end.is_dir() else listed_in(end)
                lists.setdefault(split_name(key) or "", []).extend(names)
    return lists
