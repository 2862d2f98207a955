"""Tapped hidden states, kept beside the KV blocks and shared and evicted with them.

That is what lets the drafter catch up after a prefix hit, a restart or a missed round.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Backend, BlockCopy, Span, slots_of
from paradraft.kernels.cpu.resources import map_huge_pages
from paradraft.speculation.states import STATE_DTYPE, StateRows, choose_taps


class TapCache:
    def __init__(
        self, layers: tuple[int, ...], num_blocks: int, hidden_size: int, backend: Backend
    ) -> None:
        self.layers, self._backend = layers, backend
        shape = (num_blocks * BLOCK_SIZE, len(layers), hidden_size)
        self._raw = None
        if layers and backend.device.type == "cpu":
            self._raw = memoryview(map_huge_pages(math.prod(shape) * STATE_DTYPE.itemsize))
            self._states = torch.frombuffer(self._raw, dtype=STATE_DTYPE).view(shape)
        else:
            self._states = torch.empty(shape, dtype=STATE_DTYPE, device=backend.device)
        self._known = bytearray(shape[0])  # KV can be older than this cache, or come untapped

    def write(self, spans: Sequence[Span], taps: Tensor | None) -> None:
        if self.layers:
            slots = [i for s in spans for i in slots_of(s.blocks, s.start, s.start + s.num_rows)]
            if taps is not None:
                self._backend.put_rows(self._states, slots, taps)
            for slot in slots:
                self._known[slot] = taps is not None

    def read(
        self, blocks: Sequence[int], layers: tuple[int, ...], start: int, end: int
    ) -> StateRows:
        """The states of the longest known run of positions that ends at `end`."""
        slots, taps = slots_of(blocks, start, end), choose_taps(self.layers, layers)
        num_unusable = bytes(map(self._known.__getitem__, slots)).rfind(False) + 1
        return StateRows(self._states, slots[num_unusable:], taps, self._raw)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for source, target, slides in copies:
            if self.layers and not slides:
                old, new = (slice(n * BLOCK_SIZE, (n + 1) * BLOCK_SIZE) for n in (source, target))
                self._states[new], self._known[new] = self._states[old], self._known[old]
