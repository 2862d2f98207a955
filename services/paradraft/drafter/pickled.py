"""The weights of a classic EAGLE-3 drafter, which its makers publish as a pickle."""

from pathlib import Path

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.layers import DTYPES
from paradraft.models.tensors import Stored

_FORMATS = {dtype: name for name, dtype in DTYPES.items()}


def read_pickled(path: Path) -> dict[str, Stored]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)  # which runs no code
    except Exception as error:  # a broken file raises anything, and torch's advice is unsafe
        raise UserError(
            f"Cannot read {path}: it is broken, or holds more than tensors "
            f"({type(error).__name__})."
        ) from error
    if not isinstance(loaded, dict) or not all(map(_is_plain, loaded.values())):
        raise UserError(f"Cannot read {path}: it must map names to tensors.")
    return {str(name): _as_stored(tensor) for name, tensor in loaded.items()}


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in _FORMATS:
        return False
    if value.layout != torch.strided or not value.is_cpu:
        return False
    return 0 < value.nbytes <= value.untyped_storage().nbytes()  # a view may claim any size


def _as_stored(tensor: Tensor) -> Stored:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
    return Stored(_FORMATS[tensor.dtype], tuple(tensor.shape), data)
