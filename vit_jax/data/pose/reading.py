"""Poses in FreiHAND's layout: `training_xyz.json` and its like, beside the folder `training/`."""

import collections
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.media import IMAGES, Media, is_hidden
from vit_jax.data.names import is_numeral, split_within
from vit_jax.data.pose.geometry import project
from vit_jax.data.pose.inputs import LARGEST, Keypoints, finite
from vit_jax.data.sources.places import locate
from vit_jax.data.strings import Strings
from vit_jax.data.targeted import TargetedExamples
from vit_jax.io import limits
from vit_jax.io.files import files_in, parse_json

# Of one example: `joints` [J, 3], and perhaps `vertices` [V, 3], `corners` [8, 3], the intrinsics
# `camera` [3, 3], and the `pixels` of the joints and then the corners.
Pose = dict[str, np.ndarray]
IN_SPACE = ("joints", "corners", "vertices")

_LAYOUT = "Poses come from SPLIT_xyz.json, with the photos in SPLIT/rgb/, as in FreiHAND."
_JOINTS = "_xyz.json"
_FILES: dict[str, tuple[str, Any]] = dict(  # The end of each one's name, and its last axes.
    joints=("xyz", (3,)),
    vertices=("verts", (3,)),
    corners=("corners", (8, 3)),
    camera=("K", (3, 3)),
    pixels=("uv", (2,)),
)


class PosedExamples(TargetedExamples):
    """A sequence of (an input, its `Pose`)."""

    def stacked(self, name: str, most: int = 4000) -> np.ndarray:
        """That part of up to `most` poses, each seen from its first joint."""
        poses = self.targets[:: -(-len(self) // most)]
        return np.array([pose[name] - pose["joints"][0] for pose in poses], np.float64)

    def count(self, name: str) -> int:
        return len(self.targets[0].get(name, ()))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint().encode() + self.stacked("joints").tobytes())
        return digest.hexdigest()[:16]


def open_poses(name: Any, columns: Columns, media: Media) -> Dataset:
    """The inputs are files of that `media`, except that keypoints are among the labels."""
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"This data must be a folder. {_LAYOUT}")
    columns.refuse_for(root := locate(name, _LAYOUT, labels=(".json",)))
    listings = [x for x in (files_in(root) if root.is_dir() else [root]) if _lists_joints(x)]
    if not listings:
        raise UserError(f"Found no poses in {root}. {_LAYOUT}")
    names = [split_within(x.name[: -len(_JOINTS)])[0] or "all" for x in listings]
    if len({*names}) < len(names) or (names[1:] and "all" in names):
        raise UserError(f"{root} has several files of poses: {a_few(listings)}. Name one.")
    splits = {split: _read_split(file, media) for split, file in zip(names, listings, strict=True)}
    counts = {split: x.count("joints") for split, x in splits.items()}
    if len({*counts.values()}) > 1:
        raise UserError(f"The splits of {root} have other numbers of joints: {counts}.")
    first = splits.get("train") or splits[names[0]]
    held = ", ".join(f"{first.count(x):,} {x}" for x in IN_SPACE if first.count(x))
    return Dataset(str(root), splits, (), layout="poses", notes=[f"A pose has {held}."])


def has_poses(folder: Path) -> bool:
    return folder.is_dir() and any(map(_lists_joints, files_in(folder)))


def _lists_joints(file: Path) -> bool:
    return file.name.endswith(_JOINTS) and not is_hidden(file.name)


def _read_split(listing: Path, media: Media) -> PosedExamples:
    prefix, arrays = listing.name[: -len(_JOINTS)], dict[str, np.ndarray]()
    for name, (ending, last) in _FILES.items():
        if (file := listing.with_name(f"{prefix}_{ending}.json")).exists():
            array = arrays[name] = finite(parse_json(file, limits.LABEL_BYTES), file)
            if (
                array.ndim != 3
                or array.shape[-len(last) :] != last
                or len(array) != len(arrays["joints"])
            ):
                shape = ", ".join(map(str, ["points"] * (2 - len(last)) + [*last]))
                raise UserError(
                    f"{file} must hold [{shape}] for each pose, and not {array.shape} in all."
                )
    _complete(arrays, listing)
    poses = [{k: x[n] for k, x in arrays.items()} for n in range(len(arrays["joints"]))]
    if media != Keypoints.media:
        files, rows = _numbered_files(listing.with_name(prefix), media, len(poses))
        groups = rows.astype(np.uint64) + 1 if len(rows) > len(poses) else None
        targets = [poses[row] for row in rows]
        return PosedExamples(
            Strings.of(files), np.zeros(len(rows), np.int32), groups, targets=targets
        )
    if "pixels" not in arrays:
        raise UserError(
            f"For their keypoints, {listing} needs {prefix}_uv.json or {prefix}_K.json."
        )
    return PosedExamples(arrays["pixels"], np.zeros(len(poses), np.int32), targets=poses)


def _complete(arrays: dict[str, np.ndarray], listing: Path) -> None:
    points = np.concatenate([arrays[x] for x in IN_SPACE[:2] if x in arrays], 1)
    if (extent := np.median(np.ptp(arrays["joints"], axis=1).max(1))) > LARGEST or not extent:
        raise UserError(f"The poses of {listing} are {extent:g} across. Give them in metres.")
    if "camera" in arrays and "pixels" not in arrays:
        if (points[..., 2] <= 0).any():
            raise UserError(f"{listing} has a joint behind the camera. z must point away from it.")
        arrays["pixels"] = project(points, arrays["camera"])
    if "pixels" in arrays and arrays["pixels"].shape[1] != points.shape[1]:
        raise UserError(
            f"The _uv.json of {listing} needs the pixel of each joint, then of each corner."
        )


def _numbered_files(folder: Path, media: Media, count: int) -> tuple[list[str], np.ndarray]:
    """And each one's row. FreiHAND has each pose four times, on other backgrounds."""
    folder /= "rgb" if media == IMAGES else "points"
    files = media.find(folder) if folder.is_dir() else []
    stems = [Path(file).stem for file in files]
    if odd := [file for file, stem in zip(files, stems, strict=True) if not is_numeral(stem)]:
        raise UserError(f"{odd[0]} must be named by the number of its pose, counted from 0.")
    numbers, total = [*map(int, stems)], count * max(-(-len(files) // count), 1)
    seen = collections.Counter(numbers)
    if wrong := [number for number in range(total) if seen[number] != 1]:
        raise UserError(
            f"There are {count:,} poses, so {folder} needs {media.plural} that are "
            f"numbered from 0. It has {seen[wrong[0]]} with the number {wrong[0]}."
        )
    return [files[n] for n in np.argsort(numbers)], np.arange(total) % count
