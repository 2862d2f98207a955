"""What one file of the store holds. docs/reference/stored-formats.md gives the format."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from paradraft.learning.ledger import FORMAT_VERSION


class Record(NamedTuple):
    """The end of a request's prompt, and its answer."""

    num_prompt_tokens: int
    tokens: Tensor
    states: Tensor  # [tokens - 1, layers, hidden_size]


def encode_record(record: Record) -> bytes:
    tensors = {
        "prompt_length": torch.tensor(record.num_prompt_tokens),
        "tokens": record.tokens,
        "states": record.states.cpu().contiguous(),
    }
    return save(tensors, {"format_version": str(FORMAT_VERSION)})


def read_record(path: Path, *, with_states: bool = True) -> Record | None:
    """None for one that has been deleted since it was listed, or is damaged."""
    try:
        with safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("format_version") != str(FORMAT_VERSION):
                return None
            length, tokens = (
                int(file.get_tensor("prompt_length")),
                file.get_tensor("tokens").clone(),
            )
            num_rows = file.get_slice("states").get_shape()[0]
            states = file.get_tensor("states").clone() if with_states else torch.empty(0)
    except (OSError, SafetensorError, RuntimeError):
        return None
    return Record(length, tokens, states) if 0 < length < num_rows == len(tokens) - 1 else None
