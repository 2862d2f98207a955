"""The latest hidden states, found by the text that they follow from.

vLLM computes no states for a cached prefix, and keeps none for a drafter that has missed some.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from paradraft.kernels.reference.sampling import upload
from paradraft.speculation.interface import STATE_DTYPE


def extend_keys(keys: list[int], tokens: Sequence[int]) -> None:
    """Gives each token a key, of all the text up to it. A collision would only spoil a draft."""
    previous, news = keys[-1] if keys else 0, tokens[len(keys) :]
    keys += list(accumulate(news, lambda key, token: hash((key, token)), initial=previous))[1:]


class StateCache:
    """A ring: each row that is written replaces the oldest."""

    def __init__(self, num_rows: int, num_taps: int, width: int, device: torch.device) -> None:
        self._states = torch.empty(num_rows, num_taps, width, dtype=STATE_DTYPE, device=device)
        self._key_at: list[int | None] = [None] * num_rows
        self._number_of: dict[int, int] = {}  # among all rows ever written
        self._num_written = 0

    def write(self, keys: Sequence[int], states: Tensor) -> None:
        size = len(self._key_at)
        keys, states, first = keys[-size:], states[-size:], self._num_written
        for number, key in enumerate(keys, first):
            replaced = self._key_at[number % size]
            if replaced is not None and self._number_of.get(replaced) == number - size:
                del self._number_of[replaced]
            self._key_at[number % size], self._number_of[key] = key, number
        self._num_written += len(keys)
        before_end = self._states[first % size :][: len(keys)]
        before_end.copy_(states[: len(before_end)])
        self._states[: len(keys) - len(before_end)] = states[len(before_end) :]

    def read(self, keys: Sequence[int]) -> Tensor:
        """The states of the longest known run that ends with the last key."""
        places = [number % len(self._key_at) for number in self._find(keys)]
        return self._states.index_select(0, upload(places, self._states.device))

    def renew(self, keys: Sequence[int]) -> None:
        """Keeps a prefix that is still in use, such as a system prompt, from growing old."""
        numbers = self._find(keys)
        if numbers and self._num_written - min(numbers) > len(self._key_at) // 2:
            self.write(keys[-len(numbers) :], self.read(keys))

    def _find(self, keys: Sequence[int]) -> list[int]:
        known = takewhile(self._number_of.__contains__, reversed(keys))
        return [self._number_of[key] for key in known][::-1]
