"""Decides from the masks' contents what their values mean, and refuses where that is unclear."""

import re
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data.masks import coding
from vit_jax.data.masks.coding import UNKNOWN, Coding
from vit_jax.data.masks.pairing import is_cityscapes
from vit_jax.data.masks.survey import Survey
from vit_jax.data.sources.class_lists import ClassList

_MOST_CLASSES = 4096
_MOST_IN_A_MASK = 64  # The fullest scenes of ADE20K have about half as many.
_VOID = re.compile(r"(?i)void|ignor|unlabel|unknown|undefined|background|none|border|boundary")


def decide(
    root: Path, found: Survey, listed: ClassList | None, ignore_label: int | None, count: int | None
) -> Coding:
    """`count` is how many classes there are, if the user or the model says so."""
    values = found.values
    if is_cityscapes(root):
        meaning, cure = coding.cityscapes(), "Cityscapes' label ids end at 33."
    elif _is_ade20k(root, values, listed, count):
        log.info(f"{root} is read as ADE20K: 0 is ignored, and the classes count from 1.")
        meaning, cure = coding.ade20k(root / "objectInfo150.txt"), "ADE20K's labels end at 150."
    else:
        meaning = _own(root, found, listed or _of_voc(values), ignore_label, count)
        cure = f"There are {len(meaning.classes)} classes. To skip such pixels, set ignore_label."
    for value, mask in sorted(values.items()):
        if meaning.classes_of(np.array(value)) == UNKNOWN:
            raise UserError(f"The mask {mask} has the label {value}, which is out of range. {cure}")
    return meaning


def _is_ade20k(
    root: Path, values: dict[int, str], listed: ClassList | None, count: int | None
) -> bool:
    has_info = (root / "objectInfo150.txt").exists()
    if not (root / "annotations" / "training").is_dir() or (listed and not has_info):
        return False
    is_named = all(Path(mask).name.startswith("ADE_") for mask in values.values())
    has_its_range = max(values) == 150 and len(values) > 100
    is_binary = {*values} <= {0, 1, 255}
    return count == 150 or ((has_info or is_named or has_its_range) and not is_binary)


def _of_voc(values: dict[int, str]) -> ClassList | None:
    names = (Path(mask).stem for mask in values.values())
    is_voc = all(re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", name) for name in names)
    has_its_range = max({*values} - {255}, default=0) < len(coding.VOC)
    return ClassList(list(coding.VOC), None, True) if is_voc and has_its_range else None


def _own(
    root: Path, found: Survey, listed: ClassList | None, ignore_label: int | None, count: int | None
) -> Coding:
    values = found.values
    two = len(listed.names) == 2 if listed else count in (None, 2)
    if two and 255 in values and values.keys() <= {0, 255}:
        return coding.black_and_white(listed.names if listed else ["0", "1"])
    if two and values.keys() == {0, 1, 255} and not (found.has_one_and_white or count):
        raise UserError(
            f"Some masks of {root} mark with 1, as {values[1]} does, and others with 255, as "
            f"{values[255]} does. Save them alike. If 255 is to be ignored, set num_classes=2."
        )
    labels = sorted(values.keys() - {ignore_label})
    highest = max(labels, default=0)
    if listed:
        _check_no_title(listed, highest, ignore_label, count)
        return coding.plain(listed.names, listed.colours, ignore_label)
    is_sparse = highest >= 8 and 2 * len(labels) <= highest
    is_smooth = found.most_values > _MOST_IN_A_MASK or 250 <= highest <= 255
    if not (count or found.is_painted) and (is_sparse or is_smooth):
        raise UserError(
            f"The masks of {root} have the grey levels {a_few(labels, 8)}, as in "
            f"{values[highest]}, which do not look like the indices of classes. If each level is "
            "a class, list them in classes.txt, as in `road 128 128 128`. If edges were smoothed, "
            "save the masks without that. If they are indices after all, set "
            f"num_classes={highest + 1}."
        )
    size = count or min(max(highest + 1, 2), _MOST_CLASSES)
    return coding.plain([str(index) for index in range(size)], None, ignore_label)


def _check_no_title(
    listed: ClassList, highest: int, ignore_label: int | None, count: int | None
) -> None:
    """A title would shift every name by one, and leave the last without a pixel."""
    names = listed.names
    ends_ignored = ignore_label == len(names) - 1
    if listed.is_numbered or listed.colours or count == len(names) - ends_ignored:
        return
    if not (_VOID.search(names[-1]) if ends_ignored else highest >= len(names) - 1):
        last = "would be ignored" if ends_ignored else "is in no mask"
        raise UserError(
            f"The last class of classes.txt, {names[-1]!r}, {last}. If {names[0]!r} is a title and "
            "no class, remove it. If the list is right, number its lines from 0, or set "
            f"num_classes={len(names) - ends_ignored}."
        )
