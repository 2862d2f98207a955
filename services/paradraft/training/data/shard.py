"""One file of the answer store: some answers, and the hidden states of the first few or of all."""

import json
import math
import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.weights import save_tensors
from paradraft.speculation.states import STATE_DTYPE


class Answer(NamedTuple):
    key: int
    num_prompt_tokens: int
    tokens: Tensor  # the prompt's, then the answer's


class Shard:
    """Keeps no file mapped, so that a process does not grow with the states that it has read."""

    def __init__(self, path: Path, unlabelled_taps: tuple[int, ...]) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                small = {name: file.get_tensor(name).clone() for name in names if name != "states"}
                shape = file.get_slice("states").get_shape() if "states" in names else [0]
            keys, lengths = small["keys"].tolist(), small["lengths"].tolist()
            tokens = small["tokens"].split(lengths)
            self.answers = list(map(Answer, keys, small["prompt_lengths"].tolist(), tokens))
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise UserError(f"Cannot read {path}: {error}. Delete it to have it remade.") from error
        self.num_state_bytes = math.prod(shape) * STATE_DTYPE.itemsize
        self._taps = small["tap_layers"].tolist() if "tap_layers" in small else unlabelled_taps
        bounds = pairwise(accumulate((length - 1 for length in lengths), initial=0))
        self._rows = {
            key: rows for key, rows in zip(keys, bounds, strict=True) if rows[1] <= shape[0]
        }

    def holds(self, key: int, tap_layers: Sequence[int]) -> bool:
        return key in self._rows and set(tap_layers) <= set(self._taps)

    def read_states(self, key: int, tap_layers: Sequence[int]) -> Tensor | None:
        """None when another run has deleted them since."""
        try:
            states = _read_rows(self.path, *self._rows[key])
        except (OSError, KeyError, ValueError):
            return None
        return states.index_select(1, torch.tensor([*map(self._taps.index, tap_layers)]))


def _read_rows(path: Path, start: int, end: int) -> Tensor:
    """In one read. safetensors maps the file, which from a cold disk takes five times as long."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        row_shape, offset = header["states"]["shape"][1:], header["states"]["data_offsets"][0]
        states = torch.empty(end - start, *row_shape, dtype=STATE_DTYPE)
        file.seek(offset + start * math.prod(row_shape) * STATE_DTYPE.itemsize, os.SEEK_CUR)
        if file.readinto(states.view(torch.uint8).numpy().data) < states.nbytes:
            raise ValueError(f"{path} is cut short.")
    return states


def write_shard(
    path: Path, answers: Sequence[Answer], states: list[Tensor], tap_layers: Sequence[int]
) -> None:
    tensors = {
        "keys": torch.tensor([answer.key for answer in answers]),
        "prompt_lengths": torch.tensor([answer.num_prompt_tokens for answer in answers]),
        "lengths": torch.tensor([len(answer.tokens) for answer in answers]),
        "tokens": torch.cat([answer.tokens for answer in answers]),
    }
    if states:
        tensors |= {"states": torch.cat(states), "tap_layers": torch.tensor(tap_layers)}
    save_tensors(path, tensors, {})
