"""Google Cloud Storage. A gs:// path is an `epath.Path`, which acts much like a local one."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any, cast

from vit_jax.core.errors import UserError, first_line

SCHEME = "gs://"
_RETRIES = 11  # With gcsfs's growing pauses, about three minutes.


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(SCHEME)


def remote_path(url: str) -> Path:
    from etils import epath

    _check_bucket(url.removeprefix(SCHEME).partition("/")[0])
    return cast(Path, epath.Path(url))


@functools.cache
def filesystem() -> Any:
    """The fsspec file system that epath and orbax use too."""
    from etils.epath import backend, gpath

    if importlib.util.find_spec("gcsfs") is None:
        raise UserError("Paths on gs:// need gcsfs: pip install gcsfs")
    # epath prefers TensorFlow where that is installed, whose files cannot seek and do not retry.
    os.environ["EPATH_USE_TF"] = "0"
    gpath._is_tf_installed.cache_clear()
    gcs = backend.fsspec_backend.fs(SCHEME)
    # It would remember listings for ever, while tensorstore and the other hosts write past it.
    gcs.dircache.use_listings_cache = False
    gcs.dircache.clear()
    return gcs


def is_network_error(error: BaseException) -> bool:
    """By its module, since most errors of the storage clients are not an `OSError`."""
    return type(error).__module__.startswith(("gcsfs", "aiohttp", "google."))


def list_folder(path: Path) -> list[tuple[Path, bool]]:
    """Each entry and whether it is a folder, without a request for each."""
    start = len(str(path).removeprefix(SCHEME)) + 1
    entries = filesystem().ls(str(path), detail=True)
    # The Cloud console marks a folder with an empty object, whose name within it is "".
    named = ((entry["name"][start:].rstrip("/"), entry["type"]) for entry in entries)
    return [(path / name, kind != "file") for name, kind in named if name]


def files_below(folder: Path) -> list[str]:
    """The paths, relative to `folder`, of the files at any depth."""
    start = len(str(folder).removeprefix(SCHEME)) + 1
    return [name[start:] for name in filesystem().find(str(folder)) if not name.endswith("/")]


@functools.cache
def _check_bucket(bucket: str) -> None:
    gcs = filesystem()
    try:
        gcs.call("GET", "b/{}/o", bucket, maxResults=1)
    except Exception as error:  # gcsfs and aiohttp share no class of errors.
        cause = "not found" if isinstance(error, FileNotFoundError) else first_line(error)
        raise UserError(
            f"Cannot open the bucket {SCHEME}{bucket} ({cause}). Check its name, and that this "
            "machine may use it (`gcloud auth application-default login`)."
        ) from error
    gcs.retries = _RETRIES  # Only now, so that a wrong name or no network shows at once.
