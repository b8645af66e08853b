"""An example's identity: 64 bits of its content's MD5, which a bucket lists without a download."""

import base64
import contextlib
import functools
import hashlib
import os
import posixpath
import re
import time
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data import cache
from vit_jax.data.media import IMAGES
from vit_jax.io import cloud
from vit_jax.io.files import read_part
from vit_jax.runtime import hosts

_CACHED_FROM = 1000  # Files.
_THREADS, _AT_ONCE = 8, 256
_md5 = functools.partial(hashlib.md5, usedforsecurity=False)


def of_bytes(contents: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(_of_content, contents), np.uint64)


def of_texts(texts: Iterable[str]) -> np.ndarray:
    """Case and spacing do not count, since saving a table again may change them."""
    plain = (" ".join(unicodedata.normalize("NFKC", x).casefold().split()) for x in texts)
    return of_bytes(text.encode(errors="replace") for text in plain)


def of_groups(names: Sequence[str] | None) -> np.ndarray | None:
    """0 for a blank name. "007" and "7.0" are one, as spreadsheets make them."""
    if names is None:
        return None
    plain = (re.sub(r"^0*([0-9]+)([.,]0+)?$", r"\1", name) for name in names)
    return of_texts(plain) * np.array([bool(name) for name in names], np.uint64)


def of_files(files: Sequence[str]) -> np.ndarray:
    """For a folder of frames, three are hashed. Only new or changed files are read."""
    if not len(files):
        return np.zeros(0, np.uint64)
    if cloud.is_remote(files[0]):
        return _in_bucket(files)
    stamps = _stamps(files)
    is_stamped, known = stamps != 0, dict(stamps=stamps[:0], identities=np.zeros(0, np.uint64))

    def is_fresh(stored: cache.Columns) -> bool:
        known.update(stored)
        return bool(np.isin(stamps[is_stamped], stored["stamps"]).all())

    def build() -> Iterator[cache.Columns]:
        new = np.flatnonzero(is_stamped & ~np.isin(stamps, known["stamps"]))
        read = np.array(_read_all([files[index] for index in new.tolist()]), np.uint64)
        ordered, places = np.unique(np.append(known["stamps"], stamps[new]), return_index=True)
        yield dict(stamps=ordered, identities=np.append(known["identities"], read)[places])

    folder = os.path.commonpath([os.path.dirname(os.path.abspath(files[n])) for n in (0, -1)])
    always = len(files) >= _CACHED_FROM
    stored = cache.cached(["identities", folder], build, is_fresh=is_fresh, always=always)
    found = np.zeros(len(files), np.uint64)
    found[is_stamped] = stored["identities"][np.searchsorted(stored["stamps"], stamps[is_stamped])]
    found[~is_stamped] = _read_all([files[index] for index in np.flatnonzero(~is_stamped).tolist()])
    return found


def _stamps(files: Sequence[str]) -> np.ndarray:
    """A number for each file that changes when it does; 0 if it is missing or too new to tell."""
    settled = time.time_ns() - cache.CLOCK_STEP_NS

    def stamp(file: str) -> int:
        try:
            status = os.stat(file)
        except OSError:
            return 0
        times = status.st_mtime_ns, status.st_ctime_ns
        name = zlib.crc32(os.fsencode(file))
        return hash((name, status.st_size, *times)) if times[1] < settled else 0

    return np.fromiter(map(stamp, files), np.int64, len(files))


def _read_all(files: Sequence[str]) -> list[int]:
    chunks = [files[start : start + _AT_ONCE] for start in range(0, len(files), _AT_ONCE)]
    threads = ThreadPoolExecutor(_THREADS)
    try:
        parts: Iterable[list[int]] = threads.map(lambda chunk: [*map(_read, chunk)], chunks)
        if len(chunks) > 3:
            parts = hosts.progress(parts, "Reading the files once", len(chunks))
        return [identity for part in parts for identity in part]
    finally:
        threads.shutdown(cancel_futures=True)


def _read(file: str) -> int:
    with contextlib.suppress(OSError, UserError):
        if cloud.is_remote(file):
            return _of_content(read_part(file))
        if os.path.isdir(file):
            frames = _three(sorted(filter(IMAGES.owns, os.listdir(file))))
            return _of_frames([_read(os.path.join(file, name)) for name in frames])
        if os.path.getsize(file):
            with open(file, "rb", buffering=0) as stream:
                return _identity(hashlib.file_digest(stream, _md5).digest())
    # By its name, so that empty or unreadable files do not count as copies. The loader reports it.
    return _of_content(os.fsencode("/".join(file.split("/")[-2:])))


def _in_bucket(files: Sequence[str]) -> np.ndarray:
    def build() -> Iterator[cache.Columns]:
        stated, frames = {}, dict[str, list[str]]()
        ends = [posixpath.dirname(x.removeprefix(cloud.SCHEME)) for x in (min(files), max(files))]
        folder = cloud.SCHEME + posixpath.commonpath(ends)
        for name, about in sorted(cloud.filesystem().find(folder, detail=True).items()):
            frames.setdefault((url := cloud.SCHEME + name).rpartition("/")[0], []).append(url)
            if about.get("md5Hash") and int(about["size"]):
                stated[url] = _identity(base64.b64decode(about["md5Hash"]))
        parts = [_three([*filter(IMAGES.owns, frames.get(file, ()))]) for file in files]
        wanted = (each for file, own in zip(files, parts, strict=True) for each in own or [file])
        unstated = [file for file in wanted if file not in stated]
        stated |= zip(unstated, _read_all(unstated), strict=True)
        found = (
            _of_frames([stated[each] for each in own]) if own else stated[file]
            for file, own in zip(files, parts, strict=True)
        )
        yield {"identities": np.fromiter(found, np.uint64)}

    listing = hashlib.sha256("\0".join(files).encode(errors="replace")).hexdigest()
    always = len(files) >= 10 * _CACHED_FROM  # About where the listing is cached too.
    return cache.cached(["identities", listing], build, always=always)["identities"]


def _three(frames: Sequence[str]) -> list[str]:
    return [frames[0], frames[len(frames) // 2], frames[-1]] if frames else []


def _of_frames(identities: list[int]) -> int:
    return _of_content(repr(identities).encode())


def _of_content(content: bytes) -> int:
    return _identity(_md5(content).digest())


def _identity(digest: bytes) -> int:
    return int.from_bytes(digest[:8])
