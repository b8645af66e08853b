"""Finds the images of a segmentation data set, and the mask of each."""

import os
from pathlib import Path

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data.media import IMAGES, walk
from vit_jax.data.names import mentions_masks, split_name, split_within, splits_among
from vit_jax.data.sources.listing import MASK_ENDINGS
from vit_jax.io.files import files_in, folders_in
from vit_jax.io.text_files import read_lines

Pairs = dict[str, str]  # For each image, its mask.

_IMAGES = ("images", "leftimg8bit", "jpegimages", "imgs", "img", "image")
_MASKS = ("masks", "segmentationclass", "annotations", "gtfine", "mask", "labels")
_CITYSCAPES = "_leftImg8bit", "_gtFine_labelIds"


def find_pairs(root: Path) -> dict[str, Pairs]:
    """By split; empty if there are none."""
    images, masks = _child(root, _IMAGES), _child(root, _MASKS)
    if images and masks and masks.name.lower() == "segmentationclass":
        return _as_in_voc(root, images, masks)
    folders: dict[str, tuple[Path, Path | None]]
    if images and masks:
        masked = _splits(masks)
        folders = {split: (each, masked.get(split)) for split, each in _splits(images).items()}
        folders = folders or {"all": (images, masks)}
    else:
        folders = {split: _within(root, split, each) for split, each in _splits(root).items()}
        folders = folders or {"all": _within(root, "all", root)}
        if not any(mask_folder for _, mask_folder in folders.values()):
            return {}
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


def _within(root: Path, split: str, folder: Path) -> tuple[Path, Path | None]:
    """`train/images` and `train/masks`, `train` and `train_masks`, or masks beside their images."""
    if images := _child(folder, _IMAGES):
        return images, _child(folder, _MASKS)
    if any(x.stem.endswith(MASK_ENDINGS) for x in files_in(folder) if IMAGES.owns(x.name)):
        return folder, folder
    named = (x for x in folders_in(root) if mentions_masks(x.name))
    return folder, next((x for x in named if split_within(x.name)[0] == split), None)


def _as_in_voc(root: Path, images: Path, masks: Path) -> dict[str, Pairs]:
    """Only some images have a mask, and lists of their names give the splits."""
    photos, painted = _by_name(images), _by_name(masks)
    folder = root / "ImageSets" / "Segmentation"
    lists = {split_name(x.stem): x for x in files_in(folder)} if folder.is_dir() else {}
    named = {k: [x.strip() for x in read_lines(v) if x.strip()] for k, v in lists.items() if k}
    if not painted.keys() & {*named.get("test", ())}:
        named.pop("test", None)
    for split, names in (named := named or {"all": list(painted)}).items():
        for kind, found in (("image", photos), ("mask", painted)):
            if lost := [name for name in names if name not in found]:
                raise UserError(f"{root} has no {kind} for these of {split!r}: {a_few(lost, 3)}.")
    return {split: {photos[x]: painted[x] for x in names} for split, names in named.items()}


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    found = {each.name.lower(): each for each in folders_in(folder)}
    return next((found[x] for x in names if x in found and not _holds_boxes(found[x])), None)


def _holds_boxes(folder: Path) -> bool:
    """`labels/` and `annotations/` are also where the text, XML or JSON of boxes is kept."""
    files = (name for _, names in walk(folder) for name in names)
    kinds = (x for x in files if IMAGES.owns(x) or x.lower().endswith((".txt", ".xml", ".json")))
    return not IMAGES.owns(next(kinds, "a.png")) and not any(map(IMAGES.owns, kinds))


def _splits(folder: Path) -> dict[str, Path]:
    below = {each.name: each for each in folders_in(folder) if not mentions_masks(each.name)}
    found: dict[str, Path] = {}
    for name, split in splits_among(below).items():
        if found.setdefault(split, below[name]) != below[name]:
            raise UserError(f"{found[split]} and {name} are both the {split} split. Keep one.")
    return found


def _pair(images: Path, masks: Path) -> Pairs:
    photos, painted, pairs = _by_name(images), _by_name(masks), {}
    if images == masks:
        painted = {name: file for name, file in painted.items() if name.endswith(MASK_ENDINGS)}
        photos = {name: file for name, file in photos.items() if name not in painted}
    for name, image in photos.items():
        names = [name + ending for ending in ("", *MASK_ENDINGS)][images == masks :]
        if name.endswith(_CITYSCAPES[0]):
            names = [name.removesuffix(_CITYSCAPES[0]) + _CITYSCAPES[1], *names]
        if (mask := next((painted[each] for each in names if each in painted), None)) is None:
            raise UserError(f"The image {image} has no mask. It would be {masks / names[0]}.png.")
        pairs[image] = mask
    unused = sorted(set(painted.values()) - set(pairs.values()))
    if unused := [mask for mask in unused if "_gtFine_" not in mask]:
        log.warning(f"These masks have no image and are left out: {a_few(unused, 3)}.")
    return pairs


def _by_name(folder: Path) -> dict[str, str]:
    """By the path below `folder`, without its suffix."""
    found: dict[str, str] = {}
    for file in IMAGES.find(folder):
        name = os.path.splitext(file[len(str(folder)) + 1 :])[0]
        if found.setdefault(name, file) != file:
            raise UserError(f"{found[name]} and {file} have the same name. Keep one.")
    return found
