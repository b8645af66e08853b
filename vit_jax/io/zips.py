"""Opens a zip file, which an `.npz` file and a workbook also are."""

import contextlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from vit_jax.core.errors import UserError, first_line
from vit_jax.io.files import open_bytes

_BAD_STREAM = (zlib.error, lzma.LZMAError, OSError, EOFError)
# What zipfile raises for a password, an unknown method, and a false name or offset.
_BAD_ENTRY = (zipfile.BadZipFile, RuntimeError, ValueError, OverflowError)


@contextlib.contextmanager
def open_zip(
    path: Path, fault: str, advice: str = "", content: bytes = b""
) -> Iterator[zipfile.ZipFile]:
    """An error in opening or in unpacking is told between `fault` and `advice`.

    `content` is the file's, if that has been read already.
    """
    try:
        with (
            io.BytesIO(content) if content else open_bytes(path) as stream,
            zipfile.ZipFile(stream) as opened,
        ):
            yield opened
    except UserError:
        raise
    except (*_BAD_STREAM, *_BAD_ENTRY) as error:
        raise UserError(f"{fault} ({first_line(error)}). {advice}".strip()) from error


def unpacked_size(opened: zipfile.ZipFile) -> int:
    return sum(entry.file_size for entry in opened.infolist())
