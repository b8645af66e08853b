"""A PNG for each image, in which 0 is the background and each other number is one object."""

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.boxes.layouts.files import Files
from vit_jax.data.boxes.objects import Entry, Labelled, Reading
from vit_jax.data.boxes.outlines import as_run_lengths, box_around
from vit_jax.data.masks.pairing import find_pairs
from vit_jax.data.masks.reading import read_mask
from vit_jax.runtime import hosts

_OUTLINE = 255  # After the numbers 1, 2, 3 and so on, it marks pixels without a label.


def read(files: Files) -> Reading | None:
    if files.named or not any((splits := find_pairs(files.root)).values()):
        return None
    if listed := [x for x in files.ending_in(".txt", ".csv", depth=1) if "class" in x.stem.lower()]:
        raise UserError(
            f"By {listed[0]}, the masks' numbers are classes and not objects. Train on them with "
            "--config=segment."
        )
    pairs = [(split, *pair) for split, own in splits.items() for pair in own.items()]
    images = [
        Labelled(image, "all" if files.columns.is_unsplit else split, _entries(mask, image), mask)
        for split, image, mask in hosts.progress(pairs, "Reading the masks")
    ]
    notes = ["Each number in a mask counts as one object, and all are of one class."]
    return Reading("numbered masks", images, notes=notes, frame="upright")


def object_masks(file: str, image: str) -> dict[int, np.ndarray]:
    """bool [H, W] for each object's number."""
    values, present, _ = read_mask(file, None, image)
    objects = [x for x in present.tolist() if x]
    if objects[1:] and objects == [*range(1, len(objects)), _OUTLINE] and len(objects) < _OUTLINE:
        objects.pop()
    return {number: values == number for number in objects}


def _entries(file: str, image: str) -> list[Entry]:
    return [
        Entry("object", box_around(mask), outline=as_run_lengths(mask), area=int(mask.sum()))
        for mask in object_masks(file, image).values()
    ]
