"""Opens a video or sound file with PyAV."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.io.files import PathLike, open_bytes


@contextlib.contextmanager
def open_container(path: PathLike, noun: str) -> Iterator[Any]:
    """A fault in opening or in decoding becomes an error that names the file."""
    import av

    name = os.fspath(path)
    # FFmpeg gets no path and no protocol, so a playlist cannot make it open anything else.
    settings: dict[str, Any] = dict(container_options={"protocol_whitelist": "none"})
    if "metadata_errors" in (av.open.__doc__ or ""):  # Before PyAV 19, a title must be UTF-8.
        settings["metadata_errors"] = "ignore"
    try:
        with open_bytes(name) as file:
            if not file.read(1):
                raise UserError(f"The {noun} {name} is an empty file.")
            file.seek(0)
            with av.open(file, "r", **settings) as opened:
                yield opened
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"Cannot read the {noun} {name}: {error.strerror or error}.") from error
