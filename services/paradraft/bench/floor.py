"""The time that this machine takes to read a model's weights once, doing nothing else."""

import ctypes
import mmap
import time
from statistics import median

from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.resources import ThreadPool, map_huge_pages

MAX_BYTES = 2**30  # far beyond any cache, so a larger model takes longer in proportion
NUM_PASSES = 5


class MemoryFloor:
    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._buffer: mmap.mmap | None = None

    def measure(self, weight_bytes: int) -> float | None:
        """In seconds. None without the C kernels."""
        if library.load_library() is None:
            return None
        threads = ThreadPool(library.available_instruction_sets()[0], self._num_threads)
        buffer = self._fill(min(weight_bytes, MAX_BYTES))
        address, times = ctypes.addressof(ctypes.c_char.from_buffer(buffer)), []
        with threads:
            for _ in range(NUM_PASSES):
                began = time.perf_counter()
                threads.kernels.read_memory(threads.pool, address, len(buffer))
                times.append(time.perf_counter() - began)
        return median(times) * weight_bytes / len(buffer)

    def _fill(self, num_bytes: int) -> mmap.mmap:
        """Pages that were never written would all be the same page."""
        if self._buffer is None or len(self._buffer) != num_bytes:
            self._buffer = map_huge_pages(num_bytes)
            ctypes.memset(ctypes.byref(ctypes.c_char.from_buffer(self._buffer)), 1, num_bytes)
        return self._buffer
