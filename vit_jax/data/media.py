"""The kinds of file that a data set may hold, and finding them below a folder."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from vit_jax import cloud
from vit_jax.errors import UserError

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

    def find(self, folder: Path, walked: list[str] | None = None) -> list[str]:
        """The examples at any depth below `folder`, in a fixed order.

        The local folders that it looks into are added to `walked`.
        """
        found = []
        for parent, files in _walk_bucket(folder) if cloud.is_remote(folder) else _walk(folder):
            if walked is not None and not cloud.is_remote(folder):
                walked.append(parent)
            own = [os.path.join(parent, name) for name in files if self.owns(name)]
            is_one = not own and self.frames and any(map(self.frames.owns, files))
            found += [parent] if is_one else own
        return found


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


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    # A link back up would bring in every other class.
    visited = {os.path.realpath(above) for above in folder.absolute().parents}
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_unreadable):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not is_hidden(name) and os.path.realpath(os.path.join(parent, name)) not in visited
        )
        yield parent, sorted(files)


def _walk_bucket(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """As a local copy is walked: a folder's files come before its folders."""
    paths = (name.split("/") for name in cloud.files_below(folder))
    shown = sorted((path[:-1], path[-1]) for path in paths if not any(map(is_hidden, path)))
    for parts, files in itertools.groupby(shown, key=lambda each: each[0]):
        yield "/".join([str(folder), *parts]), [name for _, name in files]


def _unreadable(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
