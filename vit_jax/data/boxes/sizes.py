"""The sizes of images, from their files' headers."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data import cache, identities
from vit_jax.data.image.decoding import opened, upright
from vit_jax.data.unreadable import is_passing
from vit_jax.runtime import hosts

_CACHED_FROM, _THREADS = 1000, 8


def measure(files: Sequence[str]) -> np.ndarray:
    """[N, 3]: the width and the height when upright, and the EXIF orientation; 0 if unreadable."""
    distinct = {file: place for place, file in enumerate(dict.fromkeys(files))}

    def build() -> Iterator[cache.Columns]:
        threads = ThreadPoolExecutor(_THREADS)
        try:
            found = hosts.progress(threads.map(_measure, distinct), "Measuring", len(distinct))
            yield {"sizes": np.array([*found], np.int64).ravel()}
        finally:
            threads.shutdown(cancel_futures=True)

    key = "sizes", hashlib.sha256(identities.of_files([*distinct]).tobytes()).hexdigest()
    sizes = cache.cached(key, build, always=len(distinct) >= _CACHED_FROM)["sizes"]
    return sizes.reshape(-1, 3)[[distinct[file] for file in files]]


def _measure(file: str) -> tuple[int, int, int]:
    try:
        with opened(file) as stored:
            return upright(stored)
    except UserError as error:
        if is_passing(error):
            raise
        return 0, 0, 1  # The loader reports it.
