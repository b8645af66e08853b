"""The files of a data set, and what the layouts with a file of labels for each image share."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.columns import Columns
from vit_jax.data.media import IMAGES, is_hidden, walk
from vit_jax.data.names import class_name, mentions_masks, split_name, split_within
from vit_jax.data.sources.tables.files import splits_by_path
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.io.files import any_path, size_of
from vit_jax.io.text_files import read_bytes, read_lines, suffix_of

_TRIED = 200


class Files:
    """Those below a folder. If `path` is a file of labels, no other is read."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path, self.columns = path, columns
        self.named = None if path.is_dir() else path
        self.root = path.parent if self.named else path
        if self.named and self.root.name.lower() == "annotations":
            self.root = self.root.parent
        self.find = Finder(self.root, IMAGES)

    def ending_in(self, *suffixes: str, depth: int = 99) -> list[Path]:
        """Those that lie at most `depth` folders down."""
        others = (any_path(x) for x in self._every if not IMAGES.owns(x))
        near = (x for x in others if len(x.relative_to(self.root).parts) <= depth + 1)
        return [x for x in near if suffix_of(x) in suffixes]

    def labels_in(self, *suffixes: str, depth: int) -> list[Path]:
        if self.named:
            return [self.named] if suffix_of(self.named) in suffixes else []
        found = self.ending_in(*suffixes, depth=depth)
        # Or a split whose export has failed would be left out in silence.
        listings = (
            x for x in found if suffix_of(x) in (".json", ".csv") and split_within(x.stem)[0]
        )
        if empty := [x for x in listings if not size_of(x)]:
            raise UserError(f"{empty[0]} is an empty file. Export it again, or remove it.")
        return found

    def any_says(self, files: Iterable[Path], pattern: str) -> bool:
        """Whether the bytes of one of the first few match, in any encoding and however damaged."""
        contents = (read_bytes(file) for file in itertools.islice(files, _TRIED))
        return any(re.search(pattern.encode(), x.replace(b"\0", b"")) for x in contents)

    @functools.cached_property
    def images(self) -> list[str]:
        """Without those in folders of masks, unless there are no others."""
        every = [*filter(IMAGES.owns, self._every)]
        return [x for x in every if not any(map(mentions_masks, self.find.folders_of(x)))] or every

    def image_for(self, labels: Path) -> str | None:
        """The image of the same name: beside that file, or else in the folder most like its own."""
        own, others = self.find.folders_of(str(labels)), self._by_stem(labels.stem)
        likeness = {x: len({*own} ^ {*self.find.folders_of(x)}) for x in others}
        best = [x for x in others if likeness[x] == min(likeness.values())]
        if len(best) > 1:
            raise UserError(f"{labels} could belong to any of {a_few(best, 3)}. Keep one.")
        return best[0] if best else None

    def splits_of(self, images: Sequence[str], lists: Mapping[str, Iterable[str]]) -> list[str]:
        """By the `lists` of each split's names or paths, or else by the images' folders.

        An image that no list names has the split "".
        """
        if self.columns.is_unsplit or not images:
            return ["all"] * len(images)
        told, known = dict[str, str](), {*images}
        for split in sorted(lists, key=("train", "val", "test").index):
            named = {name: self._listed(name, split) for name in lists[split]}
            if lost := [name for name, own in named.items() if not known.intersection(own)]:
                if split == "test" and len(lost) == len(named):  # Its labels are withheld.
                    continue
                raise UserError(
                    f"The list of the split {split!r} names images that {self.root} lacks, or has "
                    f"no labels for: {a_few(lost, 3)}. Add them, or take them off the list."
                )
            told = {image: split for own in named.values() for image in own} | told
        if told:
            return [told.get(image, "" if "train" in lists else "train") for image in images]
        return splits_by_path(images, [None] * len(images)) or ["all"] * len(images)

    def _listed(self, name: str, split: str) -> list[str]:
        return self.find.fitting(name, self.root, split) or self._by_stem(_stem(name))

    def _by_stem(self, stem: str) -> list[str]:
        return self._stems.get(class_name(stem), [])

    @functools.cached_property
    def _stems(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for image in self.images:
            found.setdefault(class_name(_stem(image)), []).append(image)
        return found

    @functools.cached_property
    def _every(self) -> list[str]:
        found = ((folder, name) for folder, names in walk(self.root) for name in names)
        return [os.path.join(folder, name) for folder, name in found if not is_hidden(name)]


def split_lists(files: Iterable[Path]) -> dict[str, list[str]]:
    """The lines of those that are named like `train.txt`."""
    named = {split_name(x.stem) or x.stem.lower(): x for x in files}
    named = {"train": named["trainval"]} | named if "trainval" in named else named
    return {k: listed_in(x) for k, x in named.items() if split_name(k)}


def listed_in(file: Path) -> list[str]:
    return [line.strip() for line in read_lines(file) if line.strip()]


def left_out(what: str, names: Sequence[object]) -> list[str]:
    """A note, if there are any."""
    shown = a_few((os.path.basename(str(name)) for name in names), 3)
    return [f"{what}: {len(names):,} ({shown})."] if names else []


def _stem(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    return os.path.splitext(name)[0] if IMAGES.owns(name) else name
