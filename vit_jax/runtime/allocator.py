"""Tunes glibc's allocator for XLA, which takes a step's scratch memory anew for every step.

Faulting those pages in costs a model on a CPU up to a third of its time. So blocks of up to 1 GiB
are kept for reuse. Larger ones are not, since glibc may then hold two. They come in huge pages,
which fault in seven times as fast.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

from vit_jax.core.machine import usable_cores, usable_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_USE_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def restart_for_huge_pages() -> None:
    """Starts this program again, since glibc reads that setting only then. Call it first of all."""
    if _suits() and _huge_pages() == "madvise" and "GLIBC_TUNABLES" not in os.environ:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"GLIBC_TUNABLES": _USE_HUGE_PAGES})


def reuse_freed_memory() -> None:
    """Call it before any thread starts, and before jax computes anything."""
    import jax

    if not _suits():
        return
    # Or a step would begin before the last has freed its block, and three would be kept.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    mallopt = ctypes.CDLL(None).mallopt
    largest = min(2**30, usable_memory() // 16)
    if mallopt(_M_MMAP_THRESHOLD, largest):  # Refused before glibc 2.35.
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)


def _suits() -> bool:
    """Only the main arena can keep large blocks, and on a large host threads would queue for it."""
    return platform.libc_ver()[0] == "glibc" and usable_cores() <= 16


def _huge_pages() -> str:
    """The kernel's mode, which it shows as in "always [madvise] never"."""
    modes = _HUGE_PAGES.read_text() if _HUGE_PAGES.exists() else "[never]"
    return modes.partition("[")[2].partition("]")[0]
