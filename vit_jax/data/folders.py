"""Reads `CLASS/image` and `SPLIT/CLASS/image` folders."""

from pathlib import Path

from vit_jax.data.dataset import Dataset, class_name, split_name
from vit_jax.data.images import SUFFIXES, find_images, is_hidden
from vit_jax.errors import UserError, some
from vit_jax.log import log


def read_folder(root: Path) -> Dataset | None:
    """None unless `root` has images in class folders."""
    folders = _subfolders(root)
    by_split: dict[str, Path] = {}
    for folder in folders:
        split = split_name(folder.name)
        if split and by_split.setdefault(split, folder) != folder:
            raise UserError(f"{by_split[split]} and {folder} are both the {split} split. Keep one.")
    # A class may be called "train" too, but then it holds images and no class folders.
    if any(_subfolders(folder) for folder in by_split.values()):
        others = [each for each in folders if each not in by_split.values() and find_images(each)]
        if others:
            log.warning(
                f"{root} is read as split folders ({some(by_split)}) that hold class folders, so "
                f"the images in {some(each.name for each in others)} are left out."
            )
        splits = {split: _read_split(folder) for split, folder in by_split.items()}
        return Dataset.from_names(str(root), {k: v for k, v in splits.items() if v is not None})
    if by_split and len(by_split) == len(folders):
        return None
    files, labels = _read_classes(root)
    if not files or (len(set(labels)) == 1 and labels[0].lower() in ("images", "img", "imgs")):
        return None
    return Dataset.from_names(str(root), {"all": (files, labels)})


def _read_split(folder: Path) -> tuple[list[str], list[str]] | None:
    files, labels = _read_classes(folder)
    if not files and find_images(folder):
        log.warning(f"{folder} has no class folders, so it is not used.")
        return None
    return files, labels


def _read_classes(root: Path) -> tuple[list[str], list[str]]:
    files: list[str] = []
    labels: list[str] = []
    empty = []
    for folder in _subfolders(root):
        found = find_images(folder)
        files += found
        labels += [class_name(folder.name)] * len(found)
        if not found:
            empty.append(folder.name)
    loose = [
        path.name
        for path in sorted(root.iterdir())
        if path.suffix.lower() in SUFFIXES and not is_hidden(path.name)
    ]
    if files and empty:
        log.warning(f"These folders in {root} hold no images and are left out: {some(empty)}.")
    if files and loose:
        log.warning(
            f"These images in {root} are in no class folder and are left out: {some(loose)}."
        )
    return files, labels


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
