"""Hidden states that stay where they lie, until one gather takes those of a whole batch."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from paradraft.kernels.uploads import upload

STATE_DTYPE = torch.bfloat16  # of hidden states that leave the verifier


class StateRows(NamedTuple):
    """They hold until the table's owner next writes to it."""

    table: Tensor  # [rows, taps, hidden_size]
    places: Sequence[int]
    taps: Sequence[int] = ()  # those that are wanted, unless all are
    raw: memoryview | None = None  # the table's bytes, which are quicker to read than a tensor

    @classmethod
    def of(cls, states: Tensor) -> Self:
        return cls(states, range(len(states)))

    @property
    def row_shape(self) -> tuple[int, int]:
        _, num_taps, width = self.table.shape
        return len(self.taps) or num_taps, width

    @property
    def row_bytes(self) -> int:
        num_taps, width = self.row_shape
        return num_taps * width * STATE_DTYPE.itemsize

    def copy(self) -> Tensor:
        return gather([self], self.table.new_empty(len(self.places), *self.row_shape))


NO_STATES = StateRows(torch.empty(0, 0, 0), ())


def choose_taps(held: tuple[int, ...], wanted: tuple[int, ...]) -> Sequence[int]:
    """From layers to `StateRows.taps`."""
    return () if wanted == held else [held.index(layer) for layer in wanted]


def gather(parts: Sequence[StateRows], out: Tensor | None = None) -> Tensor:
    """[rows, taps, hidden_size]. Without `out`, ranges that follow one another are not copied."""
    table, _, taps, _ = parts[0]
    if any(part.table is not table for part in parts):
        by_table = groupby(parts, key=lambda part: id(part.table))
        return torch.cat([gather([*own]) for _, own in by_table], out=out)
    if not taps and (run := _join_ranges(parts)):
        rows = table if run == slice(0, table.shape[0]) else table[run]
        return rows if out is None else out.copy_(rows)
    places = list(chain.from_iterable([part.places for part in parts]))
    if not taps:
        return torch.index_select(table, 0, upload(places, table.device), out=out)
    _, num_taps, width = table.shape
    index = upload([place * num_taps + tap for place in places for tap in taps], table.device)
    flat = None if out is None else out.view(-1, width)
    return torch.index_select(table.flatten(0, 1), 0, index, out=flat).view(-1, len(taps), width)


def _join_ranges(parts: Sequence[StateRows]) -> slice | None:
    start = end = parts[0].places[0] if parts[0].places else 0
    for _, places, _, _ in parts:
        if not (isinstance(places, range) and places.start == end):
            return None
        end = places.stop
    return slice(start, end)
