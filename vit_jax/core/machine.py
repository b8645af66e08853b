"""The cores and the memory that this process may use, in a container too."""

import contextlib
import functools
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores or 1, math.ceil(limit[0] / limit[1])) if limit else cores or 1


def usable_memory() -> int:
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


@functools.cache
def cpu_flags() -> frozenset[str]:
    """The processor's instruction sets, such as "avx2", among other words. Empty but on Linux."""
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.exists() else ())


def allow_open_files() -> None:
    """Raises the limit as far as the system lets a process do that itself."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _numbers(*files: str) -> list[int]:
    """What control-group files say; nothing if they are absent or set no limit ("max", -1)."""
    try:
        words = [word for file in files for word in (_CGROUP / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []
