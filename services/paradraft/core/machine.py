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


def release_free_memory() -> None:
    """After loading. glibc would keep what its temporaries took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
