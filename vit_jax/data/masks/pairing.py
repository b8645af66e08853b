"""Finds the images of a segmentation data set, and the mask of each."""

import os
from pathlib import Path

from vit_jax.data.dataset import split_name
from vit_jax.data.media import IMAGES
from vit_jax.errors import UserError, some
from vit_jax.files import folders_in
from vit_jax.log import log

Pairs = dict[str, str]  # For each image, its mask.

_IMAGES, _MASKS = ("images", "leftimg8bit"), ("masks", "annotations", "gtfine")
_MASK_ENDINGS = ("", "_mask", "_label", "_gt", "_L")
_CITYSCAPES = "_leftImg8bit", "_gtFine_labelIds"


def find_pairs(root: Path) -> dict[str, Pairs]:
    """By split, from `SPLIT/images`, `images/SPLIT` or `images`; empty if there are none."""
    images, masks = _child(root, _IMAGES), _child(root, _MASKS)
    if images and masks:
        masked = _splits(masks)
        folders = {split: (each, masked.get(split)) for split, each in _splits(images).items()}
        folders = folders or {"all": (images, masks)}
    else:
        found = ((split, _child(each, _IMAGES), each) for split, each in _splits(root).items())
        folders = {split: (own, _child(each, _MASKS)) for split, own, each in found if own}
    pairs = {}
    for split, (image_folder, mask_folder) in folders.items():
        # A test split often has its labels withheld. Those of Cityscapes are blank.
        if split == "test" and (mask_folder is None or is_cityscapes(root)):
            continue
        if mask_folder is None:
            raise UserError(f"The images in {image_folder} have no folder of masks.")
        pairs[split] = _pair(image_folder, mask_folder)
    return pairs


def is_cityscapes(root: Path) -> bool:
    return _child(root, ("gtfine",)) is not None


def is_ade20k(root: Path) -> bool:
    own_classes = (root / "classes.txt").exists() and not (root / "objectInfo150.txt").exists()
    return (root / "annotations" / "training").is_dir() and not own_classes


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    found = {each.name.lower(): each for each in folders_in(folder)}
    return next((found[name] for name in names if name in found), None)


def _splits(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for each in folders_in(folder):
        if (split := split_name(each.name)) and found.setdefault(split, each) != each:
            raise UserError(f"{found[split]} and {each} are both the {split} split. Keep one.")
    return found


def _pair(images: Path, masks: Path) -> Pairs:
    by_name, pairs = _by_name(masks), {}
    for name, image in _by_name(images).items():
        names = [name + ending for ending in _MASK_ENDINGS]
        if name.endswith(_CITYSCAPES[0]):
            names = [name.removesuffix(_CITYSCAPES[0]) + _CITYSCAPES[1], *names]
        if (mask := next((by_name[each] for each in names if each in by_name), None)) is None:
            raise UserError(f"The image {image} has no mask. It would be {masks / names[0]}.png.")
        pairs[image] = mask
    unused = sorted(set(by_name.values()) - set(pairs.values()))
    if unused := [mask for mask in unused if "_gtFine_" not in mask]:
        log.warning(f"These masks have no image and are left out: {some(unused, 3)}.")
    return pairs


def _by_name(folder: Path) -> dict[str, str]:
    """By the path below `folder`, without its suffix."""
    found: dict[str, str] = {}
    for file in IMAGES.find(folder):
        name = os.path.splitext(file[len(str(folder)) + 1 :])[0]
        if found.setdefault(name, file) != file:
            raise UserError(f"{found[name]} and {file} have the same name. Keep one.")
    return found
