"""Tensors that travel inside gRPC messages. Both ends know the type and the shape."""

import math

import torch
from torch import Tensor

from paradraft.core.errors import UserError


def encode_tensor(tensor: Tensor) -> bytes:
    return tensor.cpu().view(torch.uint8).numpy().tobytes()


def decode_tensor(data: bytes, dtype: torch.dtype, *shape: int) -> Tensor:
    if not data or len(data) != math.prod(shape) * dtype.itemsize:
        raise UserError(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}.")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
