"""Memory that two processes on one device share: by CUDA IPC on a GPU, and as a file on a CPU.

The verifier owns it, so that a drafter's death cannot take it away.
"""

import math
import mmap
import os
import secrets
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from paradraft.rpc import drafter_pb2


class SharedMemory:
    def __init__(self, data: Tensor, is_written: Any = None, file: object = None) -> None:
        self._data, self._is_written = data, is_written  # a CUDA event, which both ends hold
        self._file = file  # which stays open for later readers

    @classmethod
    def create(cls, num_bytes: int, device: torch.device) -> tuple[Self, drafter_pb2.SharedMemory]:
        handle = drafter_pb2.SharedMemory(num_bytes=num_bytes)
        if device.type == "cpu":
            handle.name = f"paradraft-{secrets.token_hex(8)}"
            file = os.fdopen(os.memfd_create(handle.name), "r+b")
            file.truncate(num_bytes)
            handle.path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            return cls(_map(file.fileno()), file=file), handle
        data = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        _, handle.allocation, _, handle.offset, handle.counter, handle.counter_offset, *_ = (
            data.untyped_storage()._share_cuda_()
        )
        with torch.cuda.device(device):
            is_written = torch.cuda.Event(interprocess=True)
            handle.event = is_written.ipc_handle()
        return cls(data, is_written), handle

    @classmethod
    def open(cls, handle: drafter_pb2.SharedMemory, device: torch.device) -> Self:
        if device.type == "cpu":
            # In another container, that process number is another process's.
            if str(Path(handle.path).readlink()) != f"/memfd:{handle.name} (deleted)":
                raise FileNotFoundError(handle.path)
            with Path(handle.path).open("r+b") as file:
                return cls(_map(file.fileno()))
        storage = torch.UntypedStorage._new_shared_cuda(
            *(device.index, handle.allocation, handle.num_bytes, handle.offset),
            *(handle.counter, handle.counter_offset, b"", False),
        )
        data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        return cls(data, torch.cuda.Event.from_ipc_handle(device, handle.event))

    def view(self, shape: tuple[int, ...], dtype: torch.dtype, *, at_end: bool) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return (self._data[-size:] if at_end else self._data[:size]).view(dtype).view(shape)

    def mark_written(self) -> None:
        if self._is_written:
            self._is_written.record(torch.cuda.current_stream(self._data.device))

    def order_after_writes(self) -> None:
        """Only the GPU waits."""
        if self._is_written:
            self._is_written.wait(torch.cuda.current_stream(self._data.device))


def _map(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
