"""Who holds what of a model's cache, and which prefixes can be found in it. No tensors."""

from array import array
from typing import cast

from paradraft.inference.cached_text import CachedText
from paradraft.inference.slots import Slots
from paradraft.inference.states import States
from paradraft.inference.windows import Windows
from paradraft.kernels.backend import BLOCK_SIZE, BlockCopy, Capacity, Span, StateUse, blocks_for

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
        self._block_kinds = [self._blocks, *([self._windows.slots] if self._windows else [])]
        self._copies: list[BlockCopy] = []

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
        count = (length := self._find_start(text, len(matched))) // BLOCK_SIZE
        fits = self._blocks.has_room(matched[:count], blocks_for(len(text.tokens)) - count)
        if not (fits and all(kind.can_admit(text, length) for kind in self._others)):
            return False
        parts = self._find_parts(text) if length % BLOCK_SIZE else []
        text.blocks.extend(map(self._blocks.hold, matched[:count]))
        for kind in self._others:
            kind.admit(text, length)
        text.num_computed = length
        ends = count, len(matched), (len(text.tokens) - PROMPT_TAIL) // BLOCK_SIZE
        forks = {text.num_shared, *(end * BLOCK_SIZE for end in ends)}
        text.forks = tuple(fork for fork in sorted(forks) if fork > 0 and self._is_shared)
        self.grow(text, len(text.tokens))
        for part, own in zip(parts, (text.blocks, text.window_blocks), strict=False):
            self._copies.append(BlockCopy(part, own[count], slides=own is text.window_blocks))
        return True

    def take_copies(self) -> list[BlockCopy]:
        """Of groups' part blocks. They must be made in this order, before the next pass."""
        copies, self._copies = self._copies, []
        return copies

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
        if text.num_computed < text.num_shared <= num_computed:
            self._publish_parts(text)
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
        return self._find_start(text, len(self._match_blocks(text)))

    def is_overtaken(self, text: CachedText) -> bool:
        """If it would get further by being admitted again."""
        index = text.num_computed // BLOCK_SIZE
        has_next = index < text.num_skippable // BLOCK_SIZE
        is_found = has_next and self._blocks.find(text.hash_of(index)) is not None
        return is_found and self.count_cached(text) > text.num_computed

    def _match_blocks(self, text: CachedText) -> list[int]:
        matched = []
        for index in range(text.num_skippable // BLOCK_SIZE):
            if (block := self._blocks.find(text.hash_of(index))) is None:
                break
            matched.append(block)
        return matched

    def _find_start(self, text: CachedText, num_matched: int) -> int:
        lengths = [*range(BLOCK_SIZE, (num_matched + 1) * BLOCK_SIZE, BLOCK_SIZE)]
        is_in_reach = 0 < text.num_shared - num_matched * BLOCK_SIZE < BLOCK_SIZE
        if is_in_reach and text.num_shared <= text.num_skippable and self._find_parts(text):
            lengths.append(text.num_shared)
        for length in reversed(lengths):
            if all(kind.can_resume(text, length) for kind in self._others):
                return length
        return 0

    def _find_parts(self, text: CachedText) -> list[int]:
        """The block of each kind in which its group's shared tokens end, or none."""
        found = [slots.find(text.key_of(text.num_shared)) for slots in self._block_kinds]
        return [] if None in found else cast(list[int], found)

    def _publish_parts(self, text: CachedText) -> None:
        """The text writes on in them, but only after the shared tokens."""
        index, rest = divmod(text.num_shared, BLOCK_SIZE)
        for slots, own in zip(self._block_kinds, (text.blocks, text.window_blocks), strict=False):
            if rest:
                slots.publish(own[index], text.key_of(text.num_shared))
