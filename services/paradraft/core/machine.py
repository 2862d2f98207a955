"""This process's share of the machine: its cores and its memory."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil


def count_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    with suppress(AttributeError):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no cgroup, or the quota "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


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
