"""The one way from a file to text: UTF-8, UTF-16 or Windows-1252; plain or gzipped."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from vit_jax.core.errors import UserError, reason
from vit_jax.io import limits
from vit_jax.io.files import open_bytes, size_of

_GZIP = b"\x1f\x8b"
_PART = 2**20
_UNICODE, _WESTERN = ("utf-8", "utf-16le", "utf-16be"), "cp1252"
# Nearly any bytes are valid Windows-1252. Other scripts, and UTF-8 with a bad byte, then look so.
_GARBLED = re.compile("[^\0-\x7f\xa0]{4}|[ÂÃÐÑ][\x80-\xbf]|â€|\0|[a-z][³¹¿][a-z]")


class NotText(UserError):
    pass


def read_text(path: Path) -> str:
    """With its line ends as they are."""
    return decode_text(read_bytes(path), str(path))


def decode_text(data: bytes, name: str) -> str:
    text, start = _decoded(data, name)[0], 0
    while len(part := text[start : start + limits.LINE_CHARACTERS + 1]) > limits.LINE_CHARACTERS:
        if (end := max(part.rfind("\n"), part.rfind("\r"))) < 0:
            raise UserError(
                f"{name} has a line of over {limits.LINE_CHARACTERS:,} characters. Is it text?"
            )
        start += end + 1
    return text


def read_lines(path: Path) -> list[str]:
    return split_lines(read_text(path))


def split_lines(text: str) -> list[str]:
    """As `wc -l` counts. `str.splitlines` would split at U+2028 or a stray CR within a sentence."""
    lines = text.split("\n" if "\n" in text else "\r")
    if not lines[-1]:
        lines.pop()
    # Files that were joined with `cat` keep each part's byte order mark.
    return [line.rstrip("\r").lstrip("\ufeff") for line in lines]


def stream_lines(path: Path) -> Iterator[str]:
    """For a file of any size. A line of over a million characters comes in parts."""
    with _opened(path) as file:
        if len(start := file.read(_PART)) == _PART:  # It must not end within a character.
            start = start.rstrip(bytes(range(128, 256)))
            start += b"\0" * (len(start) % 2)
        _, encoding = _decoded(start, str(path))
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            try:
                while line := text.readline(_PART):
                    yield line.removeprefix("\ufeff")
            except UnicodeError as error:
                raise NotText(
                    f"{path} starts as {encoding} text, but does not stay so. Save it as UTF-8."
                ) from error


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    with _opened(path) as file:
        content, packed = io.BytesIO(), size_of(path)
        while content.write(file.read(_PART)):
            limits.check_unpacked(path, content.tell(), packed)
        return content.getvalue()


def suffix_of(file: Path) -> str:
    """In lower case, and without `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with open_bytes(path) as stored:
            file = stored if stored.seekable() else io.BytesIO(stored.read())  # A pipe.
            is_packed = file.read(2) == _GZIP
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from error


def _decoded(data: bytes, name: str) -> tuple[str, str]:
    """The text and its encoding."""
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "", "utf-16" if len(data) == 2 else "utf-8"
    found = UnicodeDammit(data, user_encodings=["utf-8", _WESTERN])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    is_sound = encoding in _UNICODE or (encoding == _WESTERN and not _GARBLED.search(text))
    if text.count("\0") > len(text) / 4:  # UTF-16 without its mark can be valid UTF-8.
        raise NotText(f"{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    if not is_sound or found.contains_replacement_characters:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise NotText(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.")
    return text, encoding
