"""A data set as arrays in an `.npz` file. They are unpacked into the cache and mapped."""

import re
import shutil
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data import cache, identities
from vit_jax.data.dataset import Dataset
from vit_jax.data.names import split_within
from vit_jax.data.sources import lazy
from vit_jax.io import files, limits
from vit_jax.io.zips import open_zip, unpacked_size

_ROLES = dict(
    images={"x", "image", "images", "img", "imgs", "data"},
    labels={"y", "label", "labels", "target", "targets"},
)


def read(path: Path, *, labelled: bool = True) -> Dataset:
    folder = cache.folder_for(["npz" if labelled else "npz images", cache.stamps([path])])
    if not folder.exists():
        with cache.publishing(folder, replace=False) as draft:
            _unpack(path, draft, labelled)
    parts = {}
    for file in sorted(cache.check_kept(folder, path).glob("*.images")):
        images, labels = _mapped(file, path), None
        shape = lazy.shape_of(images, str(path))
        if labelled:
            stored = _mapped(file.with_suffix(".labels"), path)
            labels = lazy.as_labels(stored, len(images), str(path))

        def hashed(images: np.ndarray = images) -> list[cache.Columns]:
            return [{"identities": identities.of_bytes(each.tobytes() for each in images)}]

        found = cache.cached([folder.name, file.name], hashed, always=True)["identities"]
        parts[file.stem] = lazy.Part(images.__getitem__, labels, found, shape=shape)
    return lazy.assemble(str(path), parts, layout="arrays")


def _mapped(file: Path, source: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(file, "r"))
    except Exception as error:  # The header is Python text, whose parser has errors of many kinds.
        raise UserError(f"The {file.suffix[1:]} in {source} are no plain array.") from error


def _unpack(path: Path, folder: Path, labelled: bool) -> None:
    with open_zip(path, f"{path} is no whole .npz file") as opened:
        limits.check_shrinking(path, unpacked_size(opened), files.size_of(path))
        for name, member in _members(opened.namelist(), path, labelled).items():
            with files.writing_to(folder), (folder / name).open("wb") as copy:
                shutil.copyfileobj(opened.open(member), copy)


def _members(names: list[str], path: Path, labelled: bool) -> dict[str, str]:
    """By names such as "train.images"."""
    found: dict[str, list[str]] = {}
    for name in names:
        words = set(re.findall(r"[a-z]+", (key := name.removesuffix(".npy")).lower()))
        if roles := [role for role, known in _ROLES.items() if words & known]:
            found.setdefault(f"{split_within(key)[0] or 'all'}.{roles[-1]}", []).append(name)
    if not labelled:  # An array that is alone may have any name.
        found = {k: x for k, x in found.items() if k.endswith("images")} or {"all.images": names}
    splits = {name.partition(".")[0] for name in found}
    is_whole = sum(map(len, found.values())) == len(found) == (1 + labelled) * len(splits)
    if not (splits and is_whole) or ("all" in splits and len(splits) > 1):
        raise UserError(
            f"{path} has the arrays {a_few((x.removesuffix('.npy') for x in names), 8)}. A data "
            "set has images and labels, or such a pair for each split, as in x_train and y_train."
        )
    return {name: members[0] for name, members in found.items()}
