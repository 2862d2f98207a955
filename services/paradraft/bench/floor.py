"""The time that this machine takes to read a model's weights once, doing nothing else."""

import ctypes
import mmap
import time
from contextlib import suppress
from statistics import median

from paradraft.nn import c_library

MAX_BYTES = 2**30  # far beyond any cache, so a larger model takes longer in proportion
NUM_PASSES = 5


class MemoryFloor:
    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._buffer: mmap.mmap | None = None

    def measure(self, weight_bytes: int) -> float | None:
        """In seconds. None without the C kernels."""
        if (library := c_library.load_library()) is None:
            return None
        fastest_set = c_library.available_instruction_sets()[0]
        read = library.find_kernels(fastest_set.encode()).contents.read_memory
        buffer = self._fill(min(weight_bytes, MAX_BYTES))
        address, times = ctypes.addressof(ctypes.c_char.from_buffer(buffer)), []
        if not (pool := library.pool_create(self._num_threads)):
            raise OSError(f"Cannot start {self._num_threads} threads.")
        library.pool_wake(pool)
        for _ in range(NUM_PASSES):
            began = time.perf_counter()
            read(pool, address, len(buffer))
            times.append(time.perf_counter() - began)
        library.pool_destroy(pool)
        return median(times) * weight_bytes / len(buffer)

    def _fill(self, num_bytes: int) -> mmap.mmap:
        """Pages that were never written would all be the same page."""
        if self._buffer is None or len(self._buffer) != num_bytes:
            self._buffer = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                self._buffer.madvise(mmap.MADV_HUGEPAGE)
            ctypes.memset(ctypes.byref(ctypes.c_char.from_buffer(self._buffer)), 1, num_bytes)
        return self._buffer
