"""Opens a segmentation data set. Every mask is checked then, and the outcome is cached."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vit_jax import cloud, hosts
from vit_jax.data import cache
from vit_jax.data.class_lists import Colour, read_classes, title_hint
from vit_jax.data.dataset import NO_LABEL, Dataset, Examples, ListedExamples
from vit_jax.data.folders import unwrapped
from vit_jax.data.images import upright_size
from vit_jax.data.masks import coding, pairing
from vit_jax.data.masks.coding import UNKNOWN, Coding
from vit_jax.data.masks.reading import read_values
from vit_jax.data.strings import Strings
from vit_jax.errors import UserError, some
from vit_jax.files import PathLike, any_path, no_such_path
from vit_jax.log import log
from vit_jax.machine import usable_cores

_LAYOUTS = (
    "A segmentation data set is a folder with images/ and masks/, or train/ and val/ of those, or "
    "the folder of Cityscapes or ADE20K."
)
_MOST_CLASSES = 4096
_CACHED_FROM = 1000  # Masks.


@dataclasses.dataclass(frozen=True, repr=False)
class MaskedExamples(Examples):
    """Each is an image's file and int16 [H, W] of classes, with `NO_LABEL` where ignored.

    Attributes:
      files: of the images, whose labels are all 0.
      colours: that masks may be painted in, by value.
    """

    files: ListedExamples
    masks: pairing.Pairs
    coding: Coding
    colours: Sequence[Colour] | None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[str, np.ndarray]:
        image = self.files[index][0]
        labels = self.coding.classes_of(_read_checked(image, self.masks[image], self.colours))
        if (labels == UNKNOWN).any():
            raise UserError(
                f"The mask {self.masks[image]} has gained a label that is out of range."
            )
        return image, labels

    def relabel(self, new_index: np.ndarray) -> "MaskedExamples":
        table = np.append(new_index, [UNKNOWN, NO_LABEL])[self.coding.table]
        return dataclasses.replace(self, coding=dataclasses.replace(self.coding, table=table))

    def hold_out(self) -> tuple["MaskedExamples", "MaskedExamples"]:
        rest, held = self.files.hold_out()
        return dataclasses.replace(self, files=rest), dataclasses.replace(self, files=held)

    def sample(self, count: int) -> "MaskedExamples":
        return dataclasses.replace(self, files=self.files.sample(count))

    def classes_present(self) -> np.ndarray:
        return np.arange(len(self.coding.classes))  # One that no mask has drew a warning.

    def fixed_shape(self) -> None:
        return None

    def fingerprint(self) -> str:
        return self.files.fingerprint()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedDataset(Dataset):
    coding: Coding


def open_masks(name: PathLike, ignore_label: int | None, count: int | None = None) -> MaskedDataset:
    """`count` is how many classes there are, if that is known and the data does not name them."""
    root = any_path(name)
    if not root.exists():
        raise no_such_path("data set", root, _LAYOUTS)
    if not root.is_dir() or not (splits := pairing.find_pairs(root := unwrapped(root))):
        raise UserError(f"Found no images with masks in {root}. {_LAYOUTS}")
    listed = (root / "classes.txt").exists()
    names, colours = read_classes(root / "classes.txt") if listed else ([], None)
    found = {split: _survey(pairs, colours) for split, pairs in splits.items()}
    seen = {value: mask for each in reversed(found.values()) for value, mask in each.items()}

    if pairing.is_cityscapes(root):
        meaning, cure = coding.cityscapes(), "Cityscapes' label ids end at 33."
    elif pairing.is_ade20k(root):
        log.info(f"{root} is read as ADE20K: 0 is ignored, and the classes count from 1.")
        meaning, cure = coding.ade20k(root / "objectInfo150.txt"), "ADE20K's labels end at 150."
    else:
        meaning = _own_coding(seen, names, colours, ignore_label, count)
        cure = f"There are {len(meaning.classes)} classes. To skip such pixels, set ignore_label."
    for value, mask in sorted(seen.items()):
        if meaning.classes_of(np.array(value)) == UNKNOWN:
            raise UserError(f"The mask {mask} has the label {value}, which is out of range. {cure}")
    if trained := found.get("train", found.get("all")):
        present = meaning.classes_of(np.array(list(trained))).tolist()
        if absent := [
            n for i, n in enumerate(meaning.classes) if i not in (*present, meaning.ignored_class)
        ]:
            hint = title_hint(names) if names and not colours and names[-1] in absent else ""
            log.warning(f"No training mask of {root} has these classes: {some(absent)}.{hint}")

    def examples(pairs: pairing.Pairs) -> MaskedExamples:
        files = ListedExamples(Strings.of(pairs), np.zeros(len(pairs), np.int32))
        return MaskedExamples(files, pairs, meaning, colours)

    by_split = {split: examples(pairs) for split, pairs in splits.items()}
    return MaskedDataset(str(root), by_split, meaning.classes, ordered=True, coding=meaning)


def _own_coding(
    seen: dict[int, str],
    names: list[str],
    colours: list[Colour] | None,
    ignore_label: int | None,
    count: int | None,
) -> Coding:
    if 255 in seen and seen.keys() <= {0, 255}:
        if ignore_label != 255 and len(names) in (0, 2) and count in (None, 2):
            return coding.black_and_white(names or ["0", "1"])
        log.warning(
            f"The masks, such as {seen[255]}, hold only 0 and 255, and 255 is the ignore_label. If "
            "white marks the object, add --config.ignore_label=None."
        )
    if not names:
        highest = max(seen.keys() - {ignore_label}, default=0)
        names = [str(n) for n in range(count or min(max(highest + 1, 2), _MOST_CLASSES))]
    return coding.plain(names, colours, ignore_label)


def _survey(pairs: pairing.Pairs, colours: Sequence[Colour] | None) -> dict[int, str]:
    """Each value that occurs, and the first mask that has it."""
    masks = list(pairs.values())

    def values_of(image: str) -> list[int]:
        values = _read_checked(image, pairs[image], colours).ravel()
        return np.unique(values[np.flatnonzero(np.diff(values, prepend=values[0] - 1))]).tolist()

    def build() -> Iterator[cache.Columns]:
        first: dict[int, int] = {}
        threads = ThreadPoolExecutor(usable_cores())
        try:
            each = hosts.progress(threads.map(values_of, pairs), "Checking masks", len(pairs))
            for index, values in enumerate(each):
                first = dict.fromkeys(values, index) | first
        finally:
            threads.shutdown(cancel_futures=True)
        yield {"values": np.array(list(first), int), "masks": np.array(list(first.values()), int)}

    files = [*pairs, *masks]
    state = files if any(map(cloud.is_remote, files[:1])) else cache.stamps([*map(Path, files)])
    columns = cache.cached(["masks", state, colours], build, always=len(masks) >= _CACHED_FROM)
    return {v: masks[n] for v, n in zip(columns["values"].tolist(), columns["masks"], strict=True)}


def _read_checked(image: str, mask: str, colours: Sequence[Colour] | None) -> np.ndarray:
    values, (width, height) = read_values(mask, colours), upright_size(image)
    if values.shape != (height, width):
        raise UserError(
            f"The mask {mask} is {values.shape[0]}x{values.shape[1]} (height x width), but its "
            f"image {image} is {height}x{width} when upright."
        )
    return values
