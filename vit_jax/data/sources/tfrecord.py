"""The TFRecord container: each record is its length, a checksum, its bytes and a checksum."""

import itertools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import google_crc32c
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.io.files import read_part

_HEADER, _FOOTER = 12, 4


def frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def find_bounds(file: Path) -> np.ndarray:
    """Where each record starts, and where the last one ends."""
    with file.open("rb") as stream:
        return np.fromiter(_bounds(file, stream), np.int64)


def fetch(file: str, bounds: Sequence[int]) -> Callable[[int], bytes]:
    """Reads the records between `bounds` at once. Each is checked as it is taken, by its number."""
    data, first = read_part(file, bounds[0], bounds[-1]), bounds[0]
    return lambda n: _unframe(data[bounds[n] - first : bounds[n + 1] - first], file, bounds[n])


def read_all(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        for start, stop in itertools.pairwise(_bounds(file, stream)):
            stream.seek(start)
            yield _unframe(stream.read(stop - start), file, start)


def _bounds(file: Path, stream: IO[bytes]) -> Iterator[int]:
    size, start = stream.seek(0, os.SEEK_END), 0
    while start < size:
        yield start
        stream.seek(start)
        header = stream.read(_HEADER)
        stop = start + _HEADER + int.from_bytes(header[:8], "little") + _FOOTER
        if header[8:] != _checksum(header[:8]) or stop > size:
            raise _damaged(file, start)
        start = stop
    yield size


def _unframe(framed: bytes, file: Path | str, start: int) -> bytes:
    record = framed[_HEADER:-_FOOTER]
    if framed[-_FOOTER:] != _checksum(record):
        raise _damaged(file, start)
    return record


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _damaged(file: Path | str, start: int) -> UserError:
    return UserError(
        f"{file} is damaged or cut short in the record at byte {start:,}. Copy it again."
    )
