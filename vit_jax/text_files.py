"""The one way from a file to text: UTF-8, or UTF-16 with a byte order mark; plain or gzipped."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from vit_jax import cloud, limits
from vit_jax.errors import UserError, reason
from vit_jax.files import size_of

_GZIP = b"\x1f\x8b"
_PART = 2**20


class NotText(UserError):
    pass


def read_text(path: Path) -> str:
    """With its line ends as they are."""
    with _opened(path) as file:
        return "".join(_whole_lines(file, str(path), size_of(path)))


def decode_text(data: bytes, name: str) -> str:
    return "".join(_whole_lines(io.BytesIO(data), name, len(data)))


def stream_lines(path: Path) -> Iterator[str]:
    """For a file of any size. A line of over a million characters comes in parts."""
    with _opened(path) as file, _as_text(file, str(path), newline=None) as text:
        while line := text.readline(_PART):
            yield _checked(line, str(path))


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    with _opened(path) as file:
        content, packed = io.BytesIO(), size_of(path)
        while content.write(file.read(_PART)):
            limits.check_unpacked(path, content.tell(), packed)
        return content.getvalue()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    opener = cloud.filesystem().open if cloud.is_remote(path) else open
    try:
        with opener(str(path), "rb") as stored:
            file = stored if stored.seekable() else io.BytesIO(stored.read())  # A pipe.
            is_packed, _ = file.read(2) == _GZIP, file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from error


@contextlib.contextmanager
def _as_text(file: IO[bytes], name: str, newline: str | None) -> Iterator[IO[str]]:
    start, _ = file.read(2), file.seek(0)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with io.TextIOWrapper(file, encoding, newline=newline) as text:
        try:
            yield text
        except UnicodeError as error:
            text.seek(0)
            text.reconfigure(errors="replace")
            lines = enumerate(iter(lambda: text.readline(_PART), ""), 1)
            line = next((number for number, each in lines if "\ufffd" in each), 1)
            raise NotText(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from error


def _whole_lines(file: IO[bytes], name: str, packed: int) -> Iterator[str]:
    """In parts, so that a line without an end is refused before it fills the memory."""
    size = unended = 0
    with _as_text(file, name, newline="") as text:
        while part := text.read(_PART):
            ends = [place for end in "\n\r" if (place := part.find(end)) >= 0]
            if unended + min(ends, default=len(part)) > limits.LINE_CHARACTERS:
                raise UserError(
                    f"{name} has a line of over {limits.LINE_CHARACTERS:,} characters. Is it text?"
                )
            unended = len(part) + (-1 - max(map(part.rfind, "\n\r")) if ends else unended)
            limits.check_unpacked(name, size := size + len(part), packed)
            yield _checked(part, name)


def _checked(text: str, name: str) -> str:
    if text.count("\0") > len(text) / 4:  # UTF-16 without its mark can be valid UTF-8.
        raise NotText(f"{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    return text
