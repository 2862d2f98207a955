"""Tapped hidden states, kept beside the KV blocks and shared and evicted with them.

That is what lets the drafter catch up after a prefix hit, a restart or a missed round.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Backend, BlockCopy, Span, slots_of
from paradraft.kernels.uploads import upload
from paradraft.speculation.states import STATE_DTYPE, StateRows, choose_taps

MAX_UNSTORED_ROWS = 64  # storing several steps at once makes a paused drafter nearly free


class TapCache:
    def __init__(
        self, layers: tuple[int, ...], num_blocks: int, hidden_size: int, backend: Backend
    ) -> None:
        self.layers = layers
        shape = (num_blocks * BLOCK_SIZE, len(layers), hidden_size)
        self._states = torch.empty(shape, dtype=STATE_DTYPE, device=backend.device)
        # A GPU stores them while the host waits for it anyway.
        self._max_unstored = 0 if backend.runs_ahead else MAX_UNSTORED_ROWS
        self._known = np.zeros(shape[0], dtype=bool)  # KV can be older than this cache
        self._unstored: list[tuple[list[int], Tensor]] = []  # the latest steps' slots and taps

    def write(self, spans: Sequence[Span], taps: Tensor) -> None:
        """`taps` must not be changed afterwards."""
        if self.layers:
            slots = [i for s in spans for i in slots_of(s.blocks, s.start, s.start + s.num_rows)]
            self._unstored.append((slots, taps))
            if sum(len(slots) for slots, _ in self._unstored) > self._max_unstored:
                self._store()

    def read(
        self, blocks: Sequence[int], layers: tuple[int, ...], start: int, end: int
    ) -> StateRows:
        """The states of the longest known run of positions that ends at `end`."""
        slots, taps = slots_of(blocks, start, end), choose_taps(self.layers, layers)
        if slots and self._unstored:
            latest_slots, latest = self._unstored[-1]
            first = latest_slots.index(slots[0]) if slots[0] in latest_slots else 0
            if latest_slots[first : first + len(slots)] == slots:
                self._unstored[-1] = latest_slots, (latest := latest.to(STATE_DTYPE))
                return StateRows(latest, range(first, first + len(slots)), taps)
            self._store()
        num_unusable = self._known[slots].tobytes().rfind(False) + 1
        return StateRows(self._states, slots[num_unusable:], taps)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        self._store()
        for source, target, slides in copies:
            if self.layers and not slides:
                old, new = (slice(n * BLOCK_SIZE, (n + 1) * BLOCK_SIZE) for n in (source, target))
                self._states[new], self._known[new] = self._states[old], self._known[old]

    def _store(self) -> None:
        for slots, taps in self._unstored:
            self._states[upload(slots, taps.device)] = taps.to(STATE_DTYPE)
            self._known[slots] = True
        self._unstored.clear()
