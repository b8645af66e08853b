"""Lists the examples below a folder, and says which folder holds each. A large list is cached."""

import collections
import dataclasses
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_jax.core.log import log
from vit_jax.data import cache
from vit_jax.data.media import Media, is_hidden, walk
from vit_jax.data.strings import Strings
from vit_jax.io import cloud
from vit_jax.io.files import absolute, folders_in

MASK_ENDINGS = ("_mask", "_label", "_gt", "_L", "_segmentation")


class Run(NamedTuple):
    """The examples from `start` to `stop` lie in the folder whose path has these `parts`."""

    parts: tuple[str, ...]
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Listing:
    """
    Attributes:
      others: for each folder without an example of its own, its files' most common suffix, or "".
      beside: the places of files such as `a_mask.png` that lie beside their `a.png`.
    """

    root: Path
    files: Strings
    runs: list[Run]
    others: dict[tuple[str, ...], str]
    beside: np.ndarray


def list_examples(root: Path, media: Media, *, has_classes: bool = True) -> Listing:
    walked, is_flat = list[str](), bool(media.frames) and not has_classes
    key = ["listing", media.suffixes, absolute(root), str(root), *["flat"] * is_flat]
    columns = cache.cached(key, lambda: _columns(root, media, walked, is_flat), is_fresh=_is_fresh)
    if cloud.is_remote(root) and not walked:
        log.info(f"Using the cached listing of {root}. If a class has changed, delete the cache.")
    about = json.loads(columns["about"].tobytes())
    runs = [Run(tuple(parts), *span) for parts, *span in about["runs"]]
    others = {tuple(parts): suffix for parts, suffix in about["others"]}
    return Listing(root, Strings.unpack("files", columns), runs, others, columns["beside"])


def subfolders(folder: Path) -> list[Path]:
    found = [path for path in folders_in(folder) if not is_hidden(path.name)]
    if cloud.is_remote(folder):
        return found
    return [path for path in found if not folder.resolve().is_relative_to(path.resolve())]


def _columns(root: Path, media: Media, walked: list[str], is_flat: bool) -> Iterator[cache.Columns]:
    """Holds the names of one folder at a time."""
    started, runs, others, beside = time.time_ns(), list[list[Any]](), [], list[int]()

    def files() -> Iterator[str]:
        count = 0
        for folder, names in walk(root):
            walked.append(folder)
            parts = [part for part in folder[len(str(root)) :].split(os.sep) if part]
            found = media.among(folder, names)
            if found == [folder]:  # A folder of frames is one video, unless it is a class folder.
                found, parts = found if is_flat or len(parts) > 1 else [], parts[:-1] or parts
            if not found:
                suffixes = (os.path.splitext(x)[1].lower() for x in names if not is_hidden(x))
                counts = collections.Counter(suffixes)
                others.append([parts, max(counts, key=counts.__getitem__, default="")])
                continue
            if not runs or runs[-1][0] != parts:
                runs.append([parts, count, count])
            beside.extend(count + place for place in _masks_among(found))
            runs[-1][2] = count = count + len(found)
            yield from found

    yield from Strings.pack("files", files())
    if cloud.is_remote(root):  # Only the folders that may hold classes, since each takes a request.
        above = (parts[:n] for parts, *_ in runs for n in (0, 1) if parts[n:])
        walked[:] = sorted({str(root), *("/".join([str(root), *parts]) for parts in above)})
    states = _states(walked, settled_by=started - cache.CLOCK_STEP_NS)
    about = dict(runs=runs, others=others, folders=walked, states=states)
    yield dict(beside=np.array(beside, int), about=np.frombuffer(json.dumps(about).encode(), "u1"))


def _masks_among(files: Sequence[str]) -> list[int]:
    stems = [file.rpartition(".")[0] for file in files]
    masks = [(n, x.rpartition("_")[0]) for n, x in enumerate(stems) if x.endswith(MASK_ENDINGS)]
    photos = set(stems) if masks else set()
    return [place for place, photo in masks if photo in photos]


def _is_fresh(columns: cache.Columns) -> bool:
    about = json.loads(columns["about"].tobytes())
    try:
        return _states(about["folders"]) == about["states"]
    except OSError:
        return False


def _states(folders: Sequence[str], settled_by: float = np.inf) -> list[object]:
    """When each folder last gained or lost an entry; in a bucket, its subfolders."""
    if cloud.is_remote(folders[0]):
        return [[each.name for each in subfolders(cloud.remote_path(url))] for url in folders]
    statuses = map(os.stat, folders)
    return [[s.st_mtime_ns, s.st_ino] if s.st_mtime_ns < settled_by else None for s in statuses]
