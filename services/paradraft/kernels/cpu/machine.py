"""What every call into C needs. C trusts its pointers, so their shapes are checked first."""

import torch
from torch import Tensor

from paradraft.kernels.cpu.packing import Arena
from paradraft.kernels.cpu.resources import ThreadPool


class Machine(ThreadPool):
    """One instruction set's kernels, their threads and their memory."""

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        super().__init__(instruction_set, num_threads)
        self.arena = Arena(self.kernels.lanes)


def address_of(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous {dtype} {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


def check_memory(status: int) -> None:
    if status:
        raise MemoryError("the kernels could not allocate their scratch space")
