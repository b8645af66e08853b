"""Opens good photos, each perhaps with a partner: its damaged copy, or its reference."""

import collections
import dataclasses
import hashlib
import os
import re
from collections.abc import Collection
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import upright_size
from vit_jax.data.media import IMAGES, VIDEOS
from vit_jax.data.names import mentions_masks, words_and_numbers
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.listing import list_examples
from vit_jax.data.strings import Strings
from vit_jax.data.targeted import TargetedExamples
from vit_jax.io.files import any_path

DAMAGED: tuple[str, ...] = (
    "low",
    "lowres",
    "lr",
    "lq",
    "input",
    "inputs",
    "noisy",
    "rain",
    "rainy",
    "blur",
    "blurry",
    "degraded",
    "damaged",
)
REFERENCES = ("ref", "refs", "reference", "references")
_GOOD = {"high", "highres", "hr", "hq", "gt", "target", "targets", "clean", "norain", "sharp"}
_GOOD |= {"groundtruth", "good", "original", "originals"}
_ROLES = {*DAMAGED, *REFERENCES, *_GOOD}
_SCALE = re.compile(r"(?i)(?<![a-z])x([1-8])(?!\d)")


class PairedExamples(TargetedExamples):
    """A sequence of (a good photo, its partner's file)."""

    def scale(self) -> int:
        """How many times larger the first photo is than its partner."""
        good, partner = (upright_size(x)[0] for x in self[0])
        return max(round(good / partner), 1)

    def fingerprint(self) -> str:
        names = "\0".join([super().fingerprint(), *map(os.path.basename, self.targets)])
        return hashlib.sha256(os.fsencode(names)).hexdigest()[:16]


class _Name(NamedTuple):
    """What a file's path says. The deepest folder that names a `role` counts, or else the file."""

    role: str | None
    scales: set[int]
    folders: list[str]
    stem: list[str]

    @classmethod
    def of(cls, file: str, root: str, words: Collection[str]) -> "_Name":
        *folders, stem = PurePath(os.path.relpath(file, root)).with_suffix("").parts
        scales = _SCALE.findall(path := "/".join(folders))
        told = (x for part in (*folders[::-1], stem) for x in _words(part) if x in (*words, *_GOOD))
        bare = re.sub(f"(?i)x{scales[-1]}$", "", stem) if scales else stem  # As in X2/babyx2.png.
        parts = (
            [x for x in _words(_SCALE.sub("", text)) if x not in _ROLES] for text in (path, bare)
        )
        return cls(next(told, None), {*map(int, scales + _SCALE.findall(stem))}, *parts)


def open_photos(
    name: Any,
    tfds_data_dir: Any,
    columns: Columns,
    words: Collection[str],
    scales: Collection[int] = (),
) -> Dataset:
    """A partner has one of `words` in its path. Those of other `scales` are left out."""
    data = open_dataset(name, tfds_data_dir, columns=columns.aiming_at(None))
    if data.layout != "folders":
        return data
    listing = list_examples(any_path(data.name), IMAGES)
    if truths := [x for x in listing.files[listing.beside.astype(int)] if "_gt." in x]:
        raise UserError(  # The reader has taken it for a mask, and its damaged partner for a photo.
            f"{truths[0]} looks like the good half of a pair. Give the other half a role too, as "
            "in a_input.png."
        )
    splits: Any = data.splits
    found = {k: _paired([*x.images], data.name, words, scales) for k, x in splits.items()}
    if not any(found.values()):
        return data
    if alone := [split for split, pairs in found.items() if not pairs]:
        raise UserError(f"{data.name} holds pairs, but its split {alone[0]!r} has none.")
    paired: Any = found
    return dataclasses.replace(data, splits=paired, layout="pairs")


def open_videos(name: Any, columns: Columns) -> Dataset:
    """Without any folders of masks, such as DAVIS has."""
    data = open_dataset(name, None, VIDEOS, columns.aiming_at(None))
    splits: Any = dict(data.splits)
    for split, videos in splits.items():
        folders = (os.path.dirname(x) if VIDEOS.owns(x) else x for x in videos.images)
        parts = (PurePath(os.path.relpath(x, data.name)).parts for x in folders)
        splits[split] = videos.take(np.array([not any(map(mentions_masks, x)) for x in parts]))
    return dataclasses.replace(data, splits=splits)


def _paired(
    files: list[str], root: str, words: Collection[str], scales: Collection[int]
) -> PairedExamples | None:
    named = {file: _Name.of(file, root, words) for file in files}
    wanted = (k for k, x in named.items() if not scales or x.scales <= {*scales})
    sides = (
        [k for k, x in named.items() if x.role not in words],
        [k for k in wanted if named[k].role in words],
    )
    # A word that only one side's folders have, such as "bicubic", does not tell the pairs apart.
    shared = set.intersection(
        *({x for file in side for x in named[file].folders} for side in sides)
    )
    good, partners = (collections.defaultdict[Any, list[str]](list) for _ in sides)
    for side, found in zip(sides, (good, partners), strict=True):
        for file in side:
            found[*(x for x in named[file].folders if x in shared), *named[file].stem].append(file)
    is_declared = any(x.role in _GOOD for x in named.values())
    is_matched = good.keys() & partners.keys() and len(good) == len(sides[0])
    if not (partners and (is_declared or is_matched)):
        return None
    for own, other in ((good, partners), (partners, good)):
        if twice := [x for x in own.values() if x[1:]]:
            raise UserError(
                f"{a_few(twice[0], 3)} belong to one pair. Keep one, or if they differ in "
                "scale, set --config.scale."
            )
        if alone := [x[0] for key, x in own.items() if key not in other]:
            raise UserError(
                f"{root} holds pairs, but these have no partner of their name: {a_few(alone, 3)}."
            )
    images = Strings.of(x[0] for x in good.values())
    return PairedExamples(
        images, np.zeros(len(good), np.int32), targets=[partners[key][0] for key in good]
    )


def _words(text: str) -> list[str]:
    return [x.lstrip("0") or "0" for x in words_and_numbers(text)]
