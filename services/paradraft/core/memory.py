"""This process's share of the machine's memory."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil


def count_free_bytes() -> int:
    """Within its container's limit. A file cache makes way, and counts as free."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or the limit "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = dict(map(str.split, Path("/sys/fs/cgroup/memory.stat").read_text().splitlines()))
        limits.append(limit - int(used["anon"]))
    return min(limits)


def release_free_memory() -> None:
    """After loading. glibc would keep what its temporaries took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
