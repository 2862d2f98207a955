"""The latest hidden states, found by the text that they follow from.

vLLM computes no states for a cached prefix, and keeps none for a drafter that has missed some.
"""

from collections.abc import Sequence

import torch

from paradraft.speculation.states import STATE_DTYPE, StateRows, gather


def extend_keys(keys: list[int], tokens: Sequence[int]) -> None:
    """Gives each token a key, of all the text up to it. A collision would only spoil a draft."""
    key = keys[-1] if keys else 0
    keys += [key := hash((key, token)) for token in tokens[len(keys) :]]


class StateCache:
    """A ring: each row that is written replaces the oldest."""

    def __init__(self, num_rows: int, num_taps: int, width: int, device: torch.device) -> None:
        self._states = torch.empty(num_rows, num_taps, width, dtype=STATE_DTYPE, device=device)
        self._key_at: list[int | None] = [None] * num_rows
        self._number_of: dict[int, int] = {}  # among all rows ever written
        self._num_written = 0

    def write(self, keys: Sequence[int], states: StateRows) -> None:
        key_at, number_of, size = self._key_at, self._number_of, len(self._key_at)
        keys, places, first = keys[-size:], states.places[-size:], self._num_written
        for number, key in enumerate(keys, first):
            replaced = key_at[number % size]
            if replaced is not None and number_of.get(replaced) == number - size:
                del number_of[replaced]
            key_at[number % size], number_of[key] = key, number
        self._num_written += len(keys)
        room = size - first % size
        for start, own in ((first % size, places[:room]), (0, places[room:])):
            if own:
                gather([StateRows(states.table, own)], self._states[start : start + len(own)])

    def read(self, keys: Sequence[int], taps: Sequence[int] = ()) -> StateRows:
        """The states of the longest known run that ends with the last key."""
        size = len(self._key_at)
        places = [number % size for number in self._find(keys)]
        run = range(places[0], places[-1] + 1) if places else range(0)
        is_run = len(run) == len(places) and places == [*run]  # as a step's own rows are
        return StateRows(self._states, run if is_run else places, taps)

    def renew(self, keys: Sequence[int]) -> None:
        """Keeps a prefix that is still in use, such as a system prompt, from growing old."""
        numbers = self._find(keys)
        if numbers and self._num_written - min(numbers) > len(self._key_at) // 2:
            self.write(keys[-len(numbers) :], StateRows.of(self.read(keys).copy()))

    def _find(self, keys: Sequence[int]) -> list[int]:
        numbers = [self._number_of.get(key, -1) for key in keys]
        return numbers[len(keys) - numbers[::-1].index(-1) :] if -1 in numbers else numbers
