"""Reads `CLASS/file` and `SPLIT/CLASS/file` folders. The listing of a large one is cached."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vit_jax import cloud
from vit_jax.data import cache
from vit_jax.data.dataset import Dataset, ListedExamples, class_name, sort_classes, split_name
from vit_jax.data.media import Media, is_hidden
from vit_jax.data.strings import Strings
from vit_jax.errors import UserError, some
from vit_jax.files import absolute, files_in, folders_in
from vit_jax.log import log

# A folder that changed this shortly before it was listed may change again under the same time.
_CLOCK_STEP_NS = 2 * 10**9


def read_folder(root: Path, media: Media) -> Dataset | None:
    """None unless `root` has `media` in class folders."""
    listing = _Listing(root, media)
    columns = cache.cached(
        ["folders", media.suffixes, absolute(root), str(root)], listing.build, is_fresh=_is_fresh
    )
    about = json.loads(columns["about"].tobytes())
    if not about["classes"]:
        return None
    if cloud.is_remote(root) and not listing.walked:
        log.info(f"Using the cached listing of {root}. If a class has changed, delete the cache.")
    for warning in about["warnings"]:
        log.warning(warning)
    splits = {
        split: ListedExamples(Strings.unpack(split, columns), columns[f"{split}_labels"])
        for split in about["splits"]
    }
    return Dataset(str(root), splits, tuple(about["classes"]))


def unwrapped(root: Path) -> Path:
    """Unpacking an archive often leaves `flowers/flowers/`, or one folder around the splits."""
    if len(below := _subfolders(root)) != 1 or split_name(below[0].name):
        return root
    if any(not is_hidden(x.name) and x.suffix.lower() in (".csv", ".tsv") for x in files_in(root)):
        return root
    has_splits = any(split_name(each.name) for each in _subfolders(below[0]))
    if has_splits or below[0].name == root.name or (root / "__MACOSX").exists():
        log.info(f"Reading {below[0]}, the only folder in {root}.")
        return below[0]
    return root


class _Listing:
    """Holds the names of one class at a time.

    Attributes:
      walked: the folders whose state tells whether the listing still holds.
    """

    def __init__(self, root: Path, media: Media) -> None:
        self.walked: list[str] = []
        self._root, self._media = root, media
        self._warnings: list[str] = []
        self._runs: dict[str, list[tuple[str, int]]] = {}  # By split: a class and its files' count.

    def build(self) -> Iterator[cache.Columns]:
        started = time.time_ns()
        splits = self._find_splits()
        for split, folder in splits.items():
            yield from Strings.pack(split, self._read_classes(split, folder))
        classes = sort_classes(name for runs in self._runs.values() for name, _ in runs)
        if "all" in splits and [name.lower() for name in classes] in (
            ["images"],
            ["img"],
            ["imgs"],
        ):
            classes = []
        index = {name: number for number, name in enumerate(classes)}
        for split, runs in self._runs.items():
            yield {f"{split}_labels": np.zeros(0, np.int32)}
            for name, count in runs if classes else ():
                yield {f"{split}_labels": np.full(count, index[name], np.int32)}
        about = dict(
            classes=classes,
            splits=list(self._runs),
            warnings=self._warnings,
            folders=self.walked,
            states=_states(self.walked, settled_by=started - _CLOCK_STEP_NS),
        )
        yield {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}

    def _find_splits(self) -> dict[str, Path]:
        root, folders = self._root, _subfolders(self._root)
        self.walked.append(str(root))
        by_split: dict[str, Path] = {}
        for folder in folders:
            split = split_name(folder.name)
            if split and by_split.setdefault(split, folder) != folder:
                raise UserError(
                    f"{by_split[split]} and {folder} are both the {split} split. Keep one."
                )
        # A class may be called "train" too, but then it holds images and no class folders.
        if not any(_subfolders(folder) for folder in by_split.values()):
            return {} if by_split and len(by_split) == len(folders) else {"all": root}
        if others := [f for f in folders if f not in by_split.values() and self._media.find(f)]:
            self._warnings.append(
                f"{root} is read as split folders ({some(by_split)}) that hold class folders, so "
                f"the {self._media.plural} in {some(each.name for each in others)} are left out."
            )
        return by_split

    def _read_classes(self, split: str, folder: Path) -> Iterator[str]:
        self.walked.append(str(folder))
        runs, empty, media = [], [], self._media
        for subfolder in _subfolders(folder):
            # Images right in a class folder are not the frames of one video.
            if found := [x for x in media.find(subfolder, self.walked) if x != str(subfolder)]:
                runs.append((class_name(subfolder.name), len(found)))
                yield from found
            else:
                empty.append(subfolder.name)
        loose = [path.name for path in files_in(folder) if media.owns(path.name)]
        if loose and not runs:
            self._warnings.append(f"{folder} has no class folders, so it is not used.")
            return
        self._runs[split] = runs
        if runs and empty:
            self._warnings.append(
                f"These folders in {folder} hold no {media.plural} and are left out: {some(empty)}."
            )
        if loose:
            self._warnings.append(
                f"These {media.plural} in {folder} are in no class folder and are left out: "
                f"{some(loose)}."
            )


def _is_fresh(columns: cache.Columns) -> bool:
    about = json.loads(columns["about"].tobytes())
    try:
        return _states(about["folders"]) == about["states"]
    except OSError:
        return False


def _states(folders: Sequence[str], settled_by: float = np.inf) -> list[object]:
    """When each folder last gained or lost an entry; in a bucket, its subfolders."""
    if cloud.is_remote(folders[0]):
        return [[each.name for each in _subfolders(cloud.remote_path(url))] for url in folders]
    statuses = map(os.stat, folders)
    return [[s.st_mtime_ns, s.st_ino] if s.st_mtime_ns < settled_by else None for s in statuses]


def _subfolders(folder: Path) -> list[Path]:
    found = [path for path in folders_in(folder) if not is_hidden(path.name)]
    if cloud.is_remote(folder):
        return found
    return [path for path in found if not folder.resolve().is_relative_to(path.resolve())]
