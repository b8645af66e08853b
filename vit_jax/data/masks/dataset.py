"""Opens a segmentation data set. Every mask is checked then."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data.dataset import NO_LABEL, NO_MEMORY, Dataset, Examples, ListedExamples
from vit_jax.data.manifest import Listed, Manifest
from vit_jax.data.masks import meaning, pairing
from vit_jax.data.masks.coding import UNKNOWN, Coding
from vit_jax.data.masks.reading import read_mask
from vit_jax.data.masks.survey import GREYS, survey
from vit_jax.data.memory import Memory
from vit_jax.data.sources.class_lists import ClassList, Colour, read_classes
from vit_jax.data.sources.places import locate
from vit_jax.data.strings import Strings
from vit_jax.io.files import PathLike

_LAYOUTS = (
    "A segmentation data set is a folder with images/ and masks/, or train/ and val/ of those, an "
    "export of Roboflow, or the folder of Cityscapes, ADE20K or Pascal VOC."
)
_CLASS_LISTS = ("classes.txt", "class_names.txt", "labelmap.txt", "train/_classes.csv")


@dataclasses.dataclass(frozen=True, repr=False)
class MaskedExamples(Examples, Listed):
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
        mask = self.masks[image]
        labels = self.coding.classes_of(read_mask(mask, self.colours, image).values)
        if (labels == UNKNOWN).any():
            raise UserError(f"The mask {mask} has gained a label that is out of range.")
        return image, labels

    def input_at(self, index: int) -> str:
        return self.files.input_at(index)

    @property
    def manifest(self) -> Manifest:
        return self.files.manifest

    def take(self, which: np.ndarray) -> Self:
        return dataclasses.replace(self, files=self.files.take(which))

    def relabel(self, new_index: np.ndarray) -> "MaskedExamples":
        table = np.append(new_index, [UNKNOWN, NO_LABEL])[self.coding.table]
        return dataclasses.replace(self, coding=dataclasses.replace(self.coding, table=table))

    def hold_out(self, memory: Memory | None = NO_MEMORY) -> tuple[Self, Self]:
        rest, held = self.files.hold_out(memory)
        return dataclasses.replace(self, files=rest), dataclasses.replace(self, files=held)

    def sample(self, count: int) -> "MaskedExamples":
        return dataclasses.replace(self, files=self.files.sample(count))

    def classes_present(self) -> np.ndarray:
        return np.arange(len(self.coding.classes))  # `open_masks` has warned of any that is absent.

    def fixed_shape(self) -> None:
        return None

    def fingerprint(self) -> str:
        return self.files.fingerprint()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedDataset(Dataset):
    """`taught` has the classes that some training mask has."""

    coding: Coding
    taught: tuple[str, ...]


def open_masks(name: PathLike, ignore_label: int | None, count: int | None = None) -> MaskedDataset:
    """`count` is how many classes there are, if that is known."""
    root = locate(name, _LAYOUTS)
    if not root.is_dir() or not (splits := pairing.find_pairs(root)):
        raise UserError(f"Found no images with masks in {root}. {_LAYOUTS}")
    if empty := [split for split, pairs in splits.items() if not pairs]:
        raise UserError(f"The data set {root} has no examples in its split {empty[0]!r}.")
    listed = _class_list(root)
    colours = listed.colours if listed else None
    found = {split: survey(pairs, colours) for split, pairs in splits.items()}
    if functools.reduce(operator.or_, found.values()).needs_grey_levels():
        colours = GREYS
        found = {split: survey(pairs, colours) for split, pairs in splits.items()}
    whole = functools.reduce(operator.or_, found.values())
    coding = meaning.decide(root, whole, listed, ignore_label, count)

    present = coding.classes_of(np.array([*found.get("train", whole).values])).tolist()
    taught = tuple(name for index, name in enumerate(coding.classes) if index in present)
    absent = [x for n, x in enumerate(coding.classes) if n not in (*present, coding.ignored_class)]
    if absent and found.keys() & {"train", "all"}:
        log.warning(f"No training mask of {root} has these classes: {a_few(absent)}.")

    def examples(pairs: pairing.Pairs) -> MaskedExamples:
        files = ListedExamples(Strings.of(pairs), np.zeros(len(pairs), np.int32))
        return MaskedExamples(files, pairs, coding, colours)

    by_split = {split: examples(pairs) for split, pairs in splits.items()}
    return MaskedDataset(
        str(root), by_split, coding.classes, True, layout="masks", coding=coding, taught=taught
    )


def has_masks(name: PathLike) -> bool:
    return (root := locate(name, _LAYOUTS)).is_dir() and any(pairing.find_pairs(root).values())


def _class_list(root: Path) -> ClassList | None:
    files = (root / name for name in _CLASS_LISTS)
    return next((read_classes(file) for file in files if file.exists()), None)
