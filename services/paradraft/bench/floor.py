"""The time that this machine takes to read a model's weights once, doing nothing else."""

import ctypes
import time
from statistics import median

from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.resources import ThreadPool, fill_pages

MAX_BYTES = 2**30  # far beyond any cache, so a larger model takes longer in proportion
NUM_PASSES = 5


class MemoryFloor:
    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._buffer: ctypes.Array[ctypes.c_char] | None = None

    def measure(self, weight_bytes: int) -> float | None:
        """In seconds. None without the C kernels."""
        if library.load_library() is None:
            return None
        threads = ThreadPool(library.available_instruction_sets()[0], self._num_threads)
        num_bytes, times = min(weight_bytes, MAX_BYTES), []
        if self._buffer is None or len(self._buffer) != num_bytes:
            self._buffer = fill_pages(num_bytes)
        with threads:
            for _ in range(NUM_PASSES):
                began = time.perf_counter()
                threads.kernels.read_memory(threads.pool, self._buffer, num_bytes)
                times.append(time.perf_counter() - began)
        return median(times) * weight_bytes / num_bytes
