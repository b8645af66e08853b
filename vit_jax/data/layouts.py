"""Detects a data set's layout and reads it."""

from pathlib import Path

import numpy as np

from vit_jax.data import folders, idx, point_files, tables, tfds, tfds_images
from vit_jax.data.dataset import Dataset
from vit_jax.data.media import CLOUDS, IMAGES, VIDEOS, Media
from vit_jax.errors import UserError, some
from vit_jax.files import PathLike, any_path, no_such_path
from vit_jax.log import log

_LAYOUTS = (
    "A data set is a folder of class folders (or train/ and test/ of those), a CSV or TSV of "
    "file and label, a folder of idx files, tfds:NAME, or `digits`."
)


def open_dataset(
    name: PathLike, tfds_data_dir: PathLike | None = None, media: Media = IMAGES
) -> Dataset:
    if media != IMAGES and (tfds.is_tfds(name) or name == "digits"):
        raise UserError(f"{name} cannot give {media.plural}. They come from folders and tables.")
    if name == "digits":
        if Path("digits").exists():
            log.warning("Using scikit-learn's digits. For the folder of that name, write ./digits.")
        return _digits()
    if tfds.is_tfds(name):
        return tfds_images.read(tfds.Prepared.open(name, tfds_data_dir))
    path = any_path(name)
    if not path.exists():
        raise no_such_path("data set", path, _LAYOUTS, also=("digits",))
    path = folders.unwrapped(path) if path.is_dir() else path
    dataset = point_files.read_dataset(path) if media == CLOUDS else None
    dataset = dataset or (_read_file if path.is_file() else _read_folder)(path, media)
    if dataset is None:
        raise UserError(f"Found no labelled {media.plural} in {path}. {_hint(path, media)}")
    if {"images", "masks"} == {name.lower() for name in dataset.classes}:
        raise UserError(f"{path} holds images and masks. It is for a segmenter: --config=segment.")
    return dataset


def _hint(path: Path, media: Media) -> str:
    if media == IMAGES and path.is_dir() and any(map(VIDEOS.owns, VIDEOS.find(path))):
        return "It holds videos, which take --config=video and a video model."
    if media == IMAGES:
        return _LAYOUTS
    return (
        f"A data set is a folder of class folders of {media.plural} (or train/ and test/ of "
        f"those), or a CSV or TSV of file and label. The files end in {some(media.suffixes, 5)}."
    )


def _read_file(path: Path, media: Media) -> Dataset | None:
    is_table = path.suffix.lower() in tables.SUFFIXES
    return tables.read({"all": path}, str(path), media) if is_table else None


def _read_folder(path: Path, media: Media) -> Dataset | None:
    # Tables before folders, since a table's `images/` would pass for a class.
    try:
        listed = (media == IMAGES and idx.read_folder(path)) or tables.read_folder(path, media)
    except tables.NoColumns as error:
        if (dataset := folders.read_folder(path, media)) is None:
            raise
        log.warning(f"{error} The class folders are used instead.")
        return dataset
    return listed or folders.read_folder(path, media) or tables.read_only_table(path, media)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    whole = Dataset.from_names("digits", {"all": (pixels, [str(n) for n in digits.target])})
    splits = {name: whole.split(name) for name in ("train", "test")}
    return Dataset("digits", splits, whole.classes)
