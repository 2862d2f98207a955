"""The blocks of sliding layers, which a text gives back as its window leaves them behind."""

from array import array

from paradraft.inference.cached_text import CachedText
from paradraft.inference.slots import Slots
from paradraft.kernels.backend import BLOCK_SIZE, blocks_for


def count_window_blocks(window: int, max_rows: int) -> int:
    """The most that a text needs, if no pass has more rows."""
    return blocks_for(window + max_rows) + 2


class Windows:
    def __init__(self, count: int, window: int, max_rows: int) -> None:
        self.slots, self._window = Slots(count), window
        self._max_held = count_window_blocks(window, max_rows)

    def can_resume(self, text: CachedText, length: int) -> bool:
        return all(self.slots.find(text.hash_of(n)) is not None for n in self._seen(length)[::-1])

    def can_admit(self, text: CachedText, length: int) -> bool:
        end = min(blocks_for(len(text.tokens)), self._seen(length).start + self._max_held)
        return self.slots.has_room(self._find(text, length), end - length // BLOCK_SIZE)

    def admit(self, text: CachedText, length: int) -> None:
        text.num_passed = self._seen(length).start
        found = map(self.slots.hold, self._find(text, length))
        text.window_blocks = array("q", [*[0] * text.num_passed, *found])

    def grow(self, text: CachedText, num_tokens: int) -> bool:
        end = min(blocks_for(num_tokens), text.num_passed + self._max_held)
        if (num_needed := end - len(text.window_blocks)) > self.slots.num_free:
            return False
        text.window_blocks.extend(self.slots.take() for _ in range(num_needed))
        return True

    def advance(self, text: CachedText, filled: range) -> None:
        for index in filled:
            self.slots.publish(text.window_blocks[index], text.hash_of(index))
        first_needed = self._seen(text.num_computed).start  # to resume there
        for index in range(text.num_passed, first_needed):
            is_before_fork = any(index in self._seen(fork) for fork in text.forks)
            self.slots.release(text.window_blocks[index], keep=is_before_fork)
        text.num_passed = first_needed

    def release(self, text: CachedText) -> None:
        for block in reversed(text.window_blocks[text.num_passed :]):
            self.slots.release(block)
        text.window_blocks, text.num_passed = array("q"), 0

    def _seen(self, length: int) -> range:
        """The whole blocks that a row sees, if it follows those of so many tokens."""
        num_blocks = length // BLOCK_SIZE
        return range(max(0, num_blocks * BLOCK_SIZE + 1 - self._window) // BLOCK_SIZE, num_blocks)

    def _find(self, text: CachedText, length: int) -> list[int]:
        found = (self.slots.find(text.hash_of(index)) for index in self._seen(length))
        return [block for block in found if block is not None]
