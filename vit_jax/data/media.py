"""The kinds of file that a data set may hold, and finding them below a folder."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vit_jax.core.errors import UserError
from vit_jax.io import cloud

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


@dataclasses.dataclass(frozen=True)
class Media:
    """
    Attributes:
      plural: for messages.
      frames: a folder that holds these, and no file of the media's own, is one example too.
    """

    plural: str
    suffixes: tuple[str, ...]
    frames: "Media | None" = None

    def owns(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes) and not is_hidden(os.path.basename(name))

    def find(self, folder: Path) -> list[str]:
        """The examples at any depth below `folder`, in a fixed order."""
        return [each for parent, names in walk(folder) for each in self.among(parent, names)]

    def among(self, folder: str, names: list[str]) -> list[str]:
        """The examples of a folder that holds these files."""
        own = [os.path.join(folder, name) for name in names if self.owns(name)]
        return [folder] if not own and self.frames and any(map(self.frames.owns, names)) else own


IMAGES = Media(
    "images",
    (
        *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
        *(".jfif", ".jpe", ".avif", ".heic", ".heif"),
    ),
)
VIDEOS = Media(
    "videos",
    (
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts"),
        *(".m2ts", ".wmv", ".flv", ".3gp", ".ogv", ".h264", ".gif"),
    ),
    frames=IMAGES,
)
RECORDINGS = Media(
    "recordings",
    (
        *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".aif", ".aiff"),
        *(".mp4", ".mov", ".mkv", ".webm"),
    ),
)
CLOUDS = Media("point clouds", (".npy", ".xyz", ".off"))

# By suffix, the name of each format that is recognised but not read.
UNREAD_PICTURES = {
    **dict.fromkeys((".dcm", ".dicom"), "DICOM"),
    **dict.fromkeys((".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf"), "camera raw"),
    **{".nii": "NIfTI", ".svg": "SVG", ".psd": "Photoshop", ".jp2": "JPEG 2000"},
    **{".jxl": "JPEG XL", ".exr": "OpenEXR", ".fits": "FITS", ".svs": "whole-slide"},
}
_UNREAD = UNREAD_PICTURES | {
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zip"), "archive"),
    **dict.fromkeys((".pkl", ".pt", ".pth"), "pickle"),
    **{".h5": "HDF5", ".hdf5": "HDF5", ".parquet": "Parquet", ".arrow": "Arrow", ".mat": "MATLAB"},
    **{".tfrecord": "bare TFRecord", ".pdf": "PDF", ".docx": "Word", ".numbers": "Numbers"},
}


def unread_format(path: Path, suffixes: Iterable[str]) -> UserError | None:
    """The error for data whose files have one of these suffixes, if any is of a known format."""
    if (suffix := next((each for each in suffixes if each in _UNREAD), None)) is None:
        return None
    kind = _UNREAD[suffix]
    cure = "Unpack" if kind == "archive" else "Convert"
    return UserError(f"{path} holds {kind} data ({suffix}), which is not read. {cure} it first.")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder and the names of its files, before the folders within it."""
    if cloud.is_remote(folder):
        return _walk_bucket(folder)
    return _walk(str(folder), {os.path.realpath(above) for above in folder.absolute().parents})


def _walk(folder: str, above: set[str]) -> Iterator[tuple[str, list[str]]]:
    if (real := os.path.realpath(folder)) in above:  # A link back up would bring in other classes.
        return
    try:
        with os.scandir(folder) as found:
            entries = sorted((x for x in found if not is_hidden(x.name)), key=lambda x: x.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    for link in (entry.path for entry in entries if entry.is_symlink()):
        if not (re.search(r"\.\w{1,4}$", link) or os.path.exists(link)):
            raise UserError(
                f"{link} links to {os.readlink(link)}, which is not there. Is its disk mounted? "
                "Mend or remove the link."
            )
    yield folder, [entry.name for entry in entries if not entry.is_dir()]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})


def _walk_bucket(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """As a local copy is walked: a folder's files come before its folders."""
    paths = (name.split("/") for name in cloud.files_below(folder))
    shown = sorted((path[:-1], path[-1]) for path in paths if not any(map(is_hidden, path)))
    for parts, files in itertools.groupby(shown, key=lambda each: each[0]):
        yield "/".join([str(folder), *parts]), [name for _, name in files]
