"""Threads and memory for the C kernels. `paradraft bench` uses them too, so no torch here."""

import ctypes
import mmap
import weakref
from contextlib import suppress

from paradraft.kernels.cpu.library import Kernels, Seconds, load_library


class ThreadPool:
    """One instruction set's kernels and their threads, which spin inside a `with` block."""

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        library = load_library()
        assert library is not None
        self.kernels: Kernels = library.find_kernels(instruction_set.encode()).contents
        self.pool: int = library.pool_create(num_threads)
        if not self.pool:
            raise OSError(f"Cannot start {num_threads} threads.")
        self.seconds: Seconds = library.pool_seconds(self.pool).contents
        self._library = library
        # At exit a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.pool_destroy, self.pool).atexit = False

    def __enter__(self) -> None:
        self._library.pool_wake(self.pool)

    def __exit__(self, *error: object) -> None:
        self._library.pool_rest(self.pool)


def map_huge_pages(num_bytes: int) -> mmap.mmap:
    """Zeroed bytes, which take up memory only once they are written."""
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def fill_pages(num_bytes: int) -> "ctypes.Array[ctypes.c_char]":
    """For timing reads. Pages that were never written would all be the same page."""
    pages = (ctypes.c_char * num_bytes).from_buffer(map_huge_pages(num_bytes))
    ctypes.memset(pages, 1, num_bytes)
    return pages
