"""Who holds what of a model's cache, and which prefixes can be found in it. No tensors."""

from array import array

from paradraft.inference.cached_text import CachedText
from paradraft.inference.slots import Slots
from paradraft.inference.states import States
from paradraft.inference.windows import Windows
from paradraft.kernels.backend import BLOCK_SIZE, Capacity, Span, StateUse, blocks_for

PROMPT_TAIL = 8  # tokens that open an answer, and that a chat's next turn may spell otherwise
_NO_STATE = StateUse()


class BlockPool:
    def __init__(
        self, capacity: Capacity, *, window: int = 0, max_rows: int = 0, is_shared: bool = True
    ) -> None:
        """`max_rows` are those of a pass. Unless it `is_shared`, no text uses another's work."""
        self._blocks, self._is_shared = Slots(capacity.blocks), is_shared
        self._windows = Windows(capacity.window_blocks, window, max_rows) if window else None
        self._states = (
            States(capacity.states, takes_snapshots=is_shared) if capacity.states else None
        )
        self._others = [kind for kind in (self._windows, self._states) if kind]

    @property
    def num_free(self) -> int:
        """Blocks, of the kind that is scarcer."""
        num_free = self._blocks.num_free
        return min(num_free, self._windows.slots.num_free) if self._windows else num_free

    @property
    def usage(self) -> float:
        """Of the fullest kind of room."""
        kinds = self._blocks, *(kind.slots for kind in self._others)
        return max(1 - slots.num_free / slots.count for slots in kinds)

    def admit(self, text: CachedText) -> bool:
        """Gives a text its cached prefix and room for the rest, or nothing."""
        matched = self._match_blocks(text)
        count = self._count_resumable(text, len(matched))
        fits = self._blocks.has_room(matched[:count], blocks_for(len(text.tokens)) - count)
        if not (fits and all(kind.can_admit(text, count) for kind in self._others)):
            return False
        text.blocks.extend(map(self._blocks.hold, matched[:count]))
        for kind in self._others:
            kind.admit(text, count)
        text.num_computed = count * BLOCK_SIZE
        forks = {count, len(matched), (len(text.tokens) - PROMPT_TAIL) // BLOCK_SIZE}
        text.forks = tuple(n * BLOCK_SIZE for n in sorted(forks) if n > 0 and self._is_shared)
        return self.grow(text, len(text.tokens))

    def grow(self, text: CachedText, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all, or changes nothing."""
        num_needed = blocks_for(num_tokens) - len(text.blocks)
        if num_needed > self._blocks.num_free:
            return False
        if self._windows and not self._windows.grow(text, num_tokens):
            return False
        for _ in range(num_needed):
            text.blocks.append(self._blocks.take())
        return True

    def limit(self, text: CachedText, end: int) -> int:
        """Where a pass should end, if it could go as far as that."""
        return self._states.limit(text, end) if self._states else end

    def begin_pass(self, text: CachedText, start: int, num_rows: int, num_unread: int) -> Span:
        """`advance` or `release` must follow the pass."""
        state = self._states.use(text, start, start + num_rows) if self._states else _NO_STATE
        return Span(text.blocks, start, start, num_rows, num_unread, text.window_blocks, state)

    def advance(self, text: CachedText, num_computed: int) -> None:
        """Offers what committed tokens have just filled to later texts."""
        filled = range(
            text.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE * self._is_shared
        )
        text.num_computed = num_computed
        for index in filled:
            self._blocks.publish(text.blocks[index], text.hash_of(index))
        for kind in self._others:
            kind.advance(text, filled)

    def release(self, text: CachedText) -> None:
        for block in reversed(text.blocks):  # so that a prefix is evicted from its end
            self._blocks.release(block)
        for kind in self._others:
            kind.release(text)
        text.blocks, text.num_computed = array("q"), 0

    def count_cached(self, text: CachedText) -> int:
        """Leading tokens that it would not have to compute."""
        return BLOCK_SIZE * self._count_resumable(text, len(self._match_blocks(text)))

    def _match_blocks(self, text: CachedText) -> list[int]:
        matched = []
        for index in range(text.num_skippable // BLOCK_SIZE):
            if (block := self._blocks.find(text.hash_of(index))) is None:
                break
            matched.append(block)
        return matched

    def _count_resumable(self, text: CachedText, num_blocks: int) -> int:
        while num_blocks and not all(kind.can_resume(text, num_blocks) for kind in self._others):
            num_blocks -= 1
        return num_blocks
