"""Copies to a GPU. One from memory that is not pinned would wait for all that the GPU is doing."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(
    values: Sequence[Any] | NDArray[Any], device: torch.device, dtype: torch.dtype = torch.long
) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_into(buffer: Tensor, values: "array[int]") -> None:
    """To the start of a graph's input. Both hold 64-bit integers."""
    host = torch.frombuffer(values, dtype=torch.long)
    buffer[: len(values)].copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)
