"""Reads `.npy` and `.npz`. Nothing is unpickled, and no size is believed before it is checked."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.io import limits
from vit_jax.io.files import read_part, size_of
from vit_jax.io.zips import open_zip, unpacked_size


class Archive:
    """`names` has those of the arrays, which are read one by one."""

    def __init__(self, path: Path, opened: zipfile.ZipFile) -> None:
        self._path, self._opened, self.comment = path, opened, opened.comment
        self._members = {each.filename.removesuffix(".npy"): each for each in opened.infolist()}
        self.names = list(self._members)
        limits.check_unpacked(path, unpacked_size(opened), size_of(path))

    def read(self, name: str) -> np.ndarray:
        member, where = self._members[name], f"{name} in {self._path}"
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(f"{where} is packed in a way that NumPy does not write.")
        with self._opened.open(member) as stream:
            return _read_array(stream, member.file_size, where)


@contextlib.contextmanager
def open_npz(path: Path, what: str) -> Iterator[Archive]:
    advice = "If it was downloaded, it may be an error page or cut short; download it again."
    with open_zip(path, f"{path} is not {what}: it is no whole .npz file", advice) as opened:
        yield Archive(path, opened)


def read_npy(path: Path) -> np.ndarray:
    data = read_part(str(path))
    return _read_array(io.BytesIO(data), len(data), str(path))


def _read_array(stream: IO[bytes], size: int, where: str) -> np.ndarray:
    form = np.lib.format
    try:
        is_version_1 = form.read_magic(stream) == (1, 0)
        read_header = form.read_array_header_1_0 if is_version_1 else form.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception:  # The header is Python text, whose parser has errors of many kinds.
        raise UserError(
            f"{where} is not a plain array: it is damaged, or of another kind."
        ) from None
    if dtype.hasobject or not dtype.itemsize:
        raise UserError(f"{where} is not a plain array of numbers.")
    held = size - stream.tell()
    if math.prod(shape) * dtype.itemsize != held or not all(0 <= side < 2**40 for side in shape):
        raise UserError(f"{where} declares the shape {shape}, but holds {held:,} bytes.")
    stream.seek(0)
    return form.read_array(stream, allow_pickle=False)
