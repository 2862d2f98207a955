"""How many threads this process should compute on."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

MIN_SHARE_OF_FASTEST = 0.6  # of a core's rated capacity. Below that it is an efficiency core


@cache
def count_cores() -> int:
    """Physical performance cores, within this process's affinity and its container's quota."""
    if sys.platform == "linux":
        return count_linux_cores(Path("/"), os.sched_getaffinity(0))
    with suppress(OSError, subprocess.CalledProcessError, ValueError):  # only Apple's chips have it
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def count_linux_cores(root: Path, allowed: set[int]) -> int:
    """A quota is rounded down, since spinning threads would use it up and then all be stopped."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    ratings = {cpu: int(_read(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    fast = {cpu for cpu in allowed if ratings[cpu] >= MIN_SHARE_OF_FASTEST * max(ratings.values())}
    fast = fast - _parse_cpus(_read(root / "sys/devices/cpu_atom/cpus")) or fast  # Intel's
    cores = {_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast}
    return max(1, min([len(cores), *map(int, _list_quotas(root))]))


def _list_quotas(root: Path) -> list[float]:
    """In cores, of this process's cgroup and of those above it."""
    mount, quotas = root / "sys/fs/cgroup", []
    groups = [Path(line.split(":", 2)[2]) for line in _read(root / "proc/self/cgroup").splitlines()]
    for group in {Path("/"), *groups, *(above for own in groups for above in own.parents)}:
        new, old = (base / group.relative_to("/") for base in (mount, mount / "cpu"))
        version_1 = [_read(old / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(new / "cpu.max").split() or version_1
        if quota.isdecimal():  # and not "max" or -1
            quotas.append(int(quota) / int(period))
    return quotas


def _parse_cpus(listed: str) -> set[int]:
    spans = [part.split("-") for part in listed.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
