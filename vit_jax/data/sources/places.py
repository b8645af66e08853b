"""From the name of a data set to the file or folder that holds it."""

import contextlib
import hashlib
import json
import zipfile
import zlib
from pathlib import Path

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.log import log
from vit_jax.data import cache
from vit_jax.data.media import is_hidden
from vit_jax.data.names import splits_among
from vit_jax.data.sources.listing import subfolders
from vit_jax.io import cloud, limits
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.files import (
    PathLike,
    any_path,
    cache_folders,
    files_in,
    no_such_path,
    size_of,
    writing_to,
)
from vit_jax.io.text_files import suffix_of

_UTF_8_NAME = 0x800  # A flag of a zip file's entry.


def locate(name: PathLike, layouts: str, also: tuple[str, ...] = ()) -> Path:
    """A zip file is unpacked into the cache. `layouts` says what was expected."""
    if not (path := any_path(name)).exists():
        raise no_such_path("data set", path, layouts, also)
    if not (is_zip := path.suffix.lower() == ".zip" and path.is_file()):
        return _unwrapped(path, is_zip) if path.is_dir() else path
    return _unwrapped(_unpacked(path), is_zip)


def _unwrapped(root: Path, is_zip: bool) -> Path:
    """Unpacking an archive often leaves `flowers/flowers/`, or one folder around the splits."""
    if len(below := subfolders(root)) != 1 or splits_among([(only := below[0]).name]):
        return root
    files = [file for file in files_in(root) if not is_hidden(file.name)]
    if any(suffix_of(x) in SUFFIXES or splits_among([x.name.partition(".")[0]]) for x in files):
        return root
    inner = [each.name for each in subfolders(only)]
    is_packed = (is_zip and (inner or not files)) or (root / "__MACOSX").exists()
    is_packed = is_packed or only.name == root.name
    if not (is_packed or splits_among(inner) or only.name.startswith("VOC")):
        return root
    log.info(f"Reading {only}, the only folder in {root}.")
    return _unwrapped(only, is_zip=False)


def _unpacked(archive: Path) -> Path:
    version = hashlib.sha256(json.dumps(cache.stamps([archive])).encode()).hexdigest()[:24]
    folder = cache_folders("data")[0] / version
    if not folder.exists():
        log.info(f"Unpacking {archive} into {folder}.")
        with cache.publishing(folder, replace=False) as draft:
            _extract(archive, draft / archive.stem)
    if not folder.exists():
        raise UserError(f"Cannot unpack {archive} into {folder}. See VIT_JAX_CACHE.")
    return folder / archive.stem


def _extract(archive: Path, folder: Path) -> None:
    opener = cloud.filesystem().open if cloud.is_remote(archive) else open
    try:
        with (
            writing_to(folder),
            opener(str(archive), "rb") as file,
            zipfile.ZipFile(file) as opened,
        ):
            limits.check_shrinking(
                archive, sum(x.file_size for x in opened.infolist()), size_of(archive)
            )
            folder.mkdir()
            for entry in opened.infolist():
                if not entry.flag_bits & _UTF_8_NAME:  # macOS writes UTF-8 without saying so.
                    with contextlib.suppress(UnicodeError):
                        entry.filename = entry.filename.encode("cp437").decode()
                entry.filename = entry.filename.replace("\\", "/")
                opened.extract(entry, folder)  # It drops any `..` and leading slash.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"Cannot unpack {archive}: {first_line(error)}.") from error
