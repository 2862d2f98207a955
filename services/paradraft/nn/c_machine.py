"""What every call into C needs. C trusts its pointers, so their shapes are checked first."""

import weakref

import torch
from torch import Tensor

from paradraft.nn import c_library
from paradraft.nn.c_weights import Arena


class Machine:
    """One instruction set's kernels, their threads and their memory."""

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        library = c_library.load_library()
        assert library is not None
        self.kernels: c_library.Kernels = library.find_kernels(instruction_set.encode()).contents
        self.arena = Arena(self.kernels.lanes)
        self.pool: int = library.pool_create(num_threads)
        if not self.pool:
            raise OSError(f"Cannot start {num_threads} threads.")
        self.seconds: c_library.Seconds = library.pool_seconds(self.pool).contents
        self._library = library
        # At exit a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.pool_destroy, self.pool).atexit = False

    def __enter__(self) -> None:
        self._library.pool_wake(self.pool)

    def __exit__(self, *error: object) -> None:
        self._library.pool_rest(self.pool)


def address_of(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous {dtype} {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


def check_memory(status: int) -> None:
    if status:
        raise MemoryError("the kernels could not allocate their scratch space")
