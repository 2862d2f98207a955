"""Which of the drafter's KV blocks hold which sequence's context."""

from array import array
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from paradraft.kernels.backend import BLOCK_SIZE, Span, blocks_for


@dataclass
class _Held:
    blocks: "array[int]" = field(default_factory=lambda: array("q"))  # which is quick to upload
    num_rows: int = 0
    end: int = 0  # the position after the last row


class ContextCache:
    """Rows lie one after another, whatever gaps their positions have. The oldest fall away."""

    def __init__(self, num_blocks: int, max_context: int) -> None:
        self._free = list(reversed(range(num_blocks)))
        self._max_context = max_context
        self._held: OrderedDict[int, _Held] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return len(self._free)

    def append(
        self, sequence_id: int, start: int, num_rows: int, *, scratch: int, busy: Collection[int]
    ) -> Span | None:
        """Room for the rows and for `scratch` more, taken if need be from sequences not `busy`."""
        held = self._held.get(sequence_id)
        if held is None or not held.end <= start < held.end + self._max_context:
            self.release(sequence_id)
            held = self._held[sequence_id] = _Held()
        self._held.move_to_end(sequence_id)
        while held.num_rows - BLOCK_SIZE >= max(0, self._max_context - num_rows):
            self._free.append(held.blocks.pop(0))
            held.num_rows -= BLOCK_SIZE

        num_needed = blocks_for(held.num_rows + num_rows + scratch) - len(held.blocks)
        while len(self._free) < num_needed:
            idle = next((other for other in self._held if other not in busy), None)
            if idle is None:
                self.release(sequence_id)
                return None
            self.release(idle)
        for _ in range(num_needed):
            held.blocks.append(self._free.pop())
        span = Span(held.blocks, held.num_rows, start, num_rows)
        held.num_rows += num_rows
        held.end = start + num_rows
        return span

    def release(self, sequence_id: int) -> None:
        if held := self._held.pop(sequence_id, None):
            self._free += held.blocks

    def clear(self) -> None:
        for sequence_id in list(self._held):
            self.release(sequence_id)
