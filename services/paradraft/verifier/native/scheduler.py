"""Chooses the rows of each step: continuous batching, chunked prefill and preemption."""

from collections import deque
from typing import NamedTuple

from paradraft.inference.block_pool import BlockPool
from paradraft.kernels.backend import BLOCK_SIZE
from paradraft.speculation.control.budget import ByToken
from paradraft.speculation.interface import NO_DRAFT, Draft
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.stats import EngineStats


class Chunk(NamedTuple):
    """A sequence's share of a step: committed tokens from `start` to `end`, then a draft."""

    sequence: SequenceState
    start: int
    end: int
    draft: Draft = NO_DRAFT

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.end - self.start == 1 and self.end > len(self.sequence.request.prompt)

    @property
    def num_draws(self) -> int:
        """The last rows, whose next tokens are drawn. None in the middle of a prompt."""
        sequence, _, end, draft = self
        return 1 + len(draft.tokens) if len(sequence.tokens) == end < sequence.max_length else 0

    @property
    def needs_logits(self) -> bool:
        """Besides its draws."""
        sequence = self.sequence
        has_logprobs = sequence.request.num_logprobs is not None
        return bool(
            (has_logprobs or sequence.processor or self.draft.distributions) and self.num_draws
        )


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence waits and recomputes."""

    def __init__(
        self, pool: BlockPool, stats: EngineStats, *, max_sequences: int, max_rows: int
    ) -> None:
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._pool = pool
        self._stats = stats
        self.max_sequences = max_sequences
        self._max_rows = max_rows

    def schedule(self, max_prompt_rows: int | None = None) -> list[Chunk]:
        """That limit is beside a row for each running sequence, and beside the drafts."""
        chunks: list[Chunk] = []
        budget = min(self._max_rows, len(self.running) + (max_prompt_rows or self._max_rows))
        while budget and (len(chunks) < len(self.running) or self._admit_next()):
            sequence = self.running[len(chunks)]
            end = self._pool.limit(
                sequence, min(len(sequence.tokens), sequence.num_computed + budget)
            )
            if self._pool.grow(sequence, end):
                chunks.append(Chunk(sequence, sequence.num_computed, end))
                budget -= chunks[-1].num_rows
            else:
                self.preempt(self.running[-1])
        return self._add_drafts(chunks, self._max_rows - sum(chunk.num_rows for chunk in chunks))

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._pool.release(sequence)

    def preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        sequence.draft = NO_DRAFT
        self.waiting.appendleft(sequence)
        self._stats.preemptions += 1

    def _add_drafts(self, chunks: list[Chunk], budget: int) -> list[Chunk]:
        """Drafts take only the rows and blocks that are left over, so they never delay anyone.

        No cut may depend on a draft's later tokens, or it would bias a sampled one.
        """
        has_spare_blocks = self._pool.num_free >= len(chunks)  # a draft needs at most one
        drafts = []
        for sequence, _, end, _ in chunks:
            room = len(sequence.blocks) * BLOCK_SIZE - end
            drafts.append(sequence.draft if has_spare_blocks else sequence.draft.cut(room))
            sequence.draft = NO_DRAFT
        if sum(len(draft.tokens) for draft in drafts) > budget:
            lengths = ByToken().share_out([draft.survival for draft in drafts], budget)
            drafts = list(map(Draft.cut, drafts, lengths))
        for index, draft in enumerate(drafts):
            if draft.tokens:
                sequence, start, end, _ = chunks[index]
                chunks[index] = Chunk(sequence, start, end, draft)
                self._pool.grow(sequence, end + len(draft.tokens))
        return chunks

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        sequence = self.waiting[0]
        if not self._pool.admit(sequence):
            return False
        self.running.append(self.waiting.popleft())
        if sequence.num_cached is None:
            sequence.num_cached = min(sequence.num_computed, len(sequence.request.prompt))
        self._stats.prefix_cache_queries += len(sequence.tokens)
        self._stats.prefix_cache_hits += sequence.num_computed
        return True
