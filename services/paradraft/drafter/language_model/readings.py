"""What the drafter has read of each sequence, and which KV blocks hold that. No tensors."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_DRAFT_TOKENS
from paradraft.inference.block_pool import BlockPool
from paradraft.inference.cached_text import CachedText
from paradraft.kernels.backend import BLOCK_SIZE, Capacity
from paradraft.speculation.interface import Context
from paradraft.speculation.sources.lookup import TextIndex

MIN_ROWS_OF_A_PART = 4 * BLOCK_SIZE  # less of a long text is not worth reading


@dataclass(eq=False, kw_only=True)
class Reading(CachedText):
    """Its tokens are the sequence's committed ones, but for any middle part that was skipped."""

    anchor: int  # the last one's position in the sequence
    ahead: list[int] = field(default_factory=list)  # drafts whose keys and values follow theirs
    index: TextIndex = field(default_factory=TextIndex)


class Readings:
    def __init__(self, capacity: Capacity, max_length: int) -> None:
        self.pool = BlockPool(capacity)
        self._max_length = min(max_length, capacity.blocks * BLOCK_SIZE) - MAX_DRAFT_TOKENS
        self._by_id: OrderedDict[int, Reading] = OrderedDict()  # least recently used first

    def append(self, context: Context) -> Reading:
        """Drafts that turn out to have been right need not be read again."""
        sequence_id, news = context.sequence_id, context.next_tokens
        if not context.start:
            self.release(sequence_id)
            self._by_id[sequence_id] = Reading(
                tokens=[context.first_token], cache_salt=context.cache_salt, anchor=0
            )
        reading = self._by_id.get(sequence_id)
        if not (news and reading and reading.anchor == context.start):
            raise UserError("A sequence's tokens must follow on from those that were sent.")
        self._by_id.move_to_end(sequence_id)
        reading.tokens += news
        self.advance(reading, sum(takewhile(bool, map(eq, reading.ahead, news[:-1]))))
        reading.anchor, reading.ahead = context.anchor, []
        return reading

    def advance(self, reading: Reading, num_rows: int) -> None:
        self.pool.advance(reading, reading.num_computed + num_rows)

    def make_room(self, reading: Reading, max_unread: float, busy: Collection[int]) -> bool:
        """For its tokens and a draft. False if it is not worth reading, or the cache is full."""
        num_known = reading.num_computed or self.pool.count_cached(reading)
        if len(reading.tokens) - num_known > max_unread or len(reading.tokens) > self._max_length:
            if max_unread < MIN_ROWS_OF_A_PART:
                return False
            self._skip_middle(reading, num_known, max_unread)
        idle = (other for sequence_id, other in self._by_id.items() if sequence_id not in busy)
        while not self._hold_blocks(reading):
            if not (oldest := next(idle, None)):
                return False
            self._evict(oldest)
        return True

    def release(self, sequence_id: int) -> None:
        if reading := self._by_id.pop(sequence_id, None):
            self.pool.release(reading)

    def clear(self) -> None:
        """Cached prefixes stay, so that a missed round costs little."""
        for sequence_id in list(self._by_id):
            self.release(sequence_id)

    def _hold_blocks(self, reading: Reading) -> bool:
        has_some = bool(reading.blocks) or self.pool.admit(reading)
        return has_some and self.pool.grow(reading, len(reading.tokens) + MAX_DRAFT_TOKENS)

    def _skip_middle(self, reading: Reading, num_known: int, max_unread: float) -> None:
        """A model needs its first tokens. A block more of them each time fills the prefix cache."""
        share = self._max_length // 4
        num_first = min(num_known + BLOCK_SIZE, 2 * share)
        num_last = int(min(max_unread - 2 * BLOCK_SIZE, share))
        self._evict(reading)
        del reading.tokens[num_first:-num_last]
        reading.block_hashes, reading.index = [], TextIndex()

    def _evict(self, reading: Reading) -> None:
        self.pool.release(reading)
        reading.ahead = []
