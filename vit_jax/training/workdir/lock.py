"""Keeps a second trainer out of a workdir, without keeping out the heir of a killed one."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.io import cloud
from vit_jax.io.files import replace_text, writing_to

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
BEAT_SECONDS = 2.0  # A bucket takes one write a second to the same object.
_MISSED_BEATS = 4


class WorkdirLock:
    """The operating system's lock, which ends with the process.

    Where there is none, as on gs://, it is a lease: a file that its holder rewrites every two
    seconds. A newcomer that sees it stand still takes it, and a holder that finds it taken stops.
    """

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self._descriptor: int | None = None
        self._heart: threading.Thread | None = None
        self._released = threading.Event()
        self._owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._token = uuid.uuid4().hex

    def acquire(self) -> None:
        """Creates the workdir if need be. Does nothing if the lock is held already."""
        if self._descriptor is None and self._heart is None:
            with writing_to(self.workdir):
                if cloud.is_remote(self.workdir) or not self._lock_file():
                    self._take_lease()

    def check(self) -> None:
        """To be called before a write."""
        if self._heart is None:
            return
        with writing_to(self.workdir):
            lease = self._read_lease()
        if lease.get("token") != self._token:
            raise UserError(
                f"Another trainer ({lease.get('owner', 'now gone')}) has taken {self.workdir} "
                "over, so this one stops."
            )

    def _lock_file(self) -> bool:
        self.workdir.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32":
            return False
        import fcntl

        descriptor = os.open(self.workdir / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise self._in_use("") from None
            return False  # Some cluster file systems have no locks.
        self._descriptor = descriptor
        return True

    def _take_lease(self) -> None:
        if before := self._read_lease():
            log.info(f"Checking that the last trainer of {self.workdir} has ended.")
            for _ in range(_MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if (now := self._read_lease()) and now != before:
                    raise self._in_use(f" ({now.get('owner')})")
        self._write_lease()
        time.sleep(BEAT_SECONDS / 2)  # Of two that start at once, the later writer wins.
        if (now := self._read_lease()).get("token") != self._token:
            raise self._in_use(f" ({now.get('owner')})")
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # The next beat tries again; `check` tells.
                self.check()
                self._write_lease()

    def _read_lease(self) -> dict[str, Any]:
        file = self.workdir / LEASE_FILE
        try:
            # In one request: opening asks for the size first, and the holder writes meanwhile.
            remote = cloud.is_remote(file)
            return json.loads(cloud.filesystem().cat(str(file)) if remote else file.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _write_lease(self) -> None:
        lease = dict(token=self._token, owner=self._owner, time=time.time())
        replace_text(self.workdir / LEASE_FILE, json.dumps(lease))

    def _in_use(self, by: str) -> UserError:
        return UserError(
            f"Another trainer{by} is running in {self.workdir}. Stop it, or choose another workdir."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._heart is not None:
            self._released.set()
            self._heart.join()
            with contextlib.suppress(Exception):  # Left behind, it delays the next launch by 8 s.
                self.check()
                (self.workdir / LEASE_FILE).unlink()
