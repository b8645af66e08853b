"""The cores and the memory that this process may use, in a container too."""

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


def _numbers(*files: str) -> list[int]:
    """What control-group files say; nothing if they are absent or set no limit ("max", -1)."""
    try:
        words = [word for file in files for word in (_CGROUP / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []
