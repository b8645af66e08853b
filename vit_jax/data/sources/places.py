"""From the name of a data set to the file or folder that holds it."""

import contextlib
from pathlib import Path

from vit_jax.core.log import log
from vit_jax.data import cache
from vit_jax.data.media import is_hidden
from vit_jax.data.names import splits_among
from vit_jax.data.sources.listing import subfolders
from vit_jax.io import files, limits
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.text_files import suffix_of
from vit_jax.io.zips import open_zip, unpacked_size

_UTF_8_NAME = 0x800  # A flag of a zip file's entry.


def locate(
    name: files.PathLike, layouts: str, also: tuple[str, ...] = (), labels: tuple[str, ...] = ()
) -> Path:
    """A zip file is unpacked into the cache. `layouts` says what was expected.

    `labels` has the suffixes of the files of labels, besides those of tables.
    """
    labels = (*SUFFIXES, *labels)
    if not (path := files.any_path(name)).exists():
        raise files.no_such_path("data set", path, layouts, also)
    if path.suffix.lower() == ".zip" and path.is_file():
        return _unwrapped(_unpacked(path), labels, is_zip=True)
    return _unwrapped(path, labels, is_zip=False) if path.is_dir() else path


def _unwrapped(root: Path, labels: tuple[str, ...], is_zip: bool) -> Path:
    """Unpacking an archive often leaves `flowers/flowers/`, or one folder around the splits."""
    if len(below := subfolders(root)) != 1 or splits_among([(only := below[0]).name]):
        return root
    beside = [file for file in files.files_in(root) if not is_hidden(file.name)]
    if any(suffix_of(x) in labels or splits_among([x.name.partition(".")[0]]) for x in beside):
        return root
    inner = [each.name for each in subfolders(only)]
    is_packed = (is_zip and (inner or not beside)) or (root / "__MACOSX").exists()
    is_packed = is_packed or only.name == root.name
    if not (is_packed or splits_among(inner) or only.name.startswith("VOC")):
        return root
    log.info(f"Reading {only}, the only folder in {root}.")
    return _unwrapped(only, labels, is_zip=False)


def _unpacked(archive: Path) -> Path:
    folder = cache.folder_for(cache.stamps([archive]))
    if not folder.exists():
        log.info(f"Unpacking {archive} into {folder}.")
        with cache.publishing(folder, replace=False) as draft:
            _extract(archive, draft / archive.stem)
    return cache.check_kept(folder, archive) / archive.stem


def _extract(archive: Path, folder: Path) -> None:
    advice = "If another program can, name the folder that it gives."
    with open_zip(archive, f"Cannot unpack {archive} into the cache", advice) as opened:
        limits.check_shrinking(archive, unpacked_size(opened), files.size_of(archive))
        folder.mkdir()
        for entry in opened.infolist():
            if not entry.flag_bits & _UTF_8_NAME:  # macOS writes UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    entry.filename = entry.filename.encode("cp437").decode()
            entry.filename = entry.filename.replace("\\", "/")
            opened.extract(entry, folder)  # It drops any `..` and leading slash.
