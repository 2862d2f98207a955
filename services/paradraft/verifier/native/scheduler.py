"""Chooses the rows of each step: continuous batching, chunked prefill and preemption."""

from bisect import insort
from collections.abc import Callable, Sequence
from itertools import count
from operator import attrgetter

from paradraft.inference.block_pool import BlockPool
from paradraft.kernels.backend import BLOCK_SIZE
from paradraft.speculation.control.budget import ByToken
from paradraft.speculation.interface import NO_DRAFT
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.native.pace import Allowance
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.stats import EngineStats

MAX_PASSED_OVER = 3  # steps in which others pass the oldest prompt, before it has a turn


class Scheduler:
    """Every sequence that decodes has a row in every step. Prompts share what is left."""

    def __init__(
        self, pool: BlockPool, stats: EngineStats, *, max_sequences: int, max_rows: int
    ) -> None:
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []  # the last is the first to give up its blocks
        self.max_sequences = max_sequences
        self._pool, self._stats, self._max_rows = pool, stats, max_rows
        self._arrivals = count()
        self._num_passed_over = 0
        self._has_room = True  # for the prompt that last asked

    @property
    def num_prompts(self) -> int:
        """That the next steps will probably read."""
        places = self.max_sequences - len(self.running) if self._has_room else 0
        num_begun = sum([one.num_uncomputed > 1 for one in self.running])
        return num_begun + min(len(self.waiting), places)

    def add(self, sequence: SequenceState) -> None:
        sequence.arrival = next(self._arrivals)
        self._queue(sequence)

    def schedule(self, allow: Callable[[Sequence[Chunk]], Allowance]) -> list[Chunk]:
        self._make_room()
        decoding = [one for one in self.running if one.num_uncomputed == 1][: self._max_rows]
        chunks = [Chunk(one, one.num_computed, len(one.tokens), one.draft) for one in decoding]
        may_admit = self.waiting and len(self.running) < self.max_sequences
        if may_admit or any(one.num_uncomputed > 1 for one in self.running):
            self._add_prompts(chunks, allow(chunks))
        return self._fit_drafts(chunks) if any(one.draft.tokens for one in decoding) else chunks

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._pool.release(sequence)

    def preempt(self, sequence: SequenceState) -> None:
        self.remove(sequence)
        sequence.draft, sequence.was_preempted = NO_DRAFT, True
        self._queue(sequence)
        self._stats.preemptions += 1

    def _queue(self, sequence: SequenceState) -> None:
        sequence.num_expected_hits = self._pool.count_cached(sequence)
        self.waiting.append(sequence)

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            if self._pool.grow(self.running[index], len(self.running[index].tokens)):
                index += 1
            else:
                self.preempt(self.running[-1])

    def _add_prompts(self, chunks: list[Chunk], allowance: Allowance) -> None:
        oldest, prompts = self._order_prompts()
        was_waiting, num_waiting, first = not oldest.blocks, len(self.waiting), len(chunks)
        room, self._has_room = self._max_rows - len(chunks), True
        for sequence in prompts:
            if not (room and allowance.count_rows(sequence.num_computed)):
                break
            # Once one has to wait for room, no other may take it.
            if sequence.blocks or (self._has_room and self._admit(sequence)):
                start = sequence.num_computed
                num_rows = max(1, min(room, sequence.num_uncomputed, allowance.count_rows(start)))
                end = self._pool.limit(sequence, start + num_rows)
                chunks.append(Chunk(sequence, start, end))
                allowance.spend(chunks[-1])
                room = room - (end - start) if end == len(sequence.tokens) else 0
        if any(chunk.sequence is oldest for chunk in chunks[first:]):
            self._num_passed_over = 0
        else:
            self._num_passed_over += len(self.waiting) < num_waiting if was_waiting else 1

    def _order_prompts(self) -> tuple[SequenceState, list[SequenceState]]:
        """With the oldest. One starts again if another has meanwhile read further in its text."""
        for sequence in [one for one in self.running if one.num_uncomputed > 1]:
            if self._pool.is_overtaken(sequence):
                sequence.overtaken_at = sequence.num_computed
                self.remove(sequence)
                self._queue(sequence)
        prompts = [*(one for one in self.running if one.num_uncomputed > 1), *self.waiting]
        oldest = min(prompts, key=attrgetter("arrival"))
        prompts.sort(key=_urgency)
        if self._num_passed_over >= MAX_PASSED_OVER:
            prompts.sort(key=lambda one: one is not oldest)
            oldest.keeps_its_blocks |= oldest.was_preempted and not oldest.blocks
        return oldest, prompts

    def _admit(self, sequence: SequenceState) -> bool:
        self._has_room = len(self.running) < self.max_sequences and self._pool.admit(sequence)
        if self._has_room:
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_seniority)
            if not sequence.was_preempted:  # or it would find mostly its own work
                self._count_hits(sequence)
        return self._has_room

    def _count_hits(self, sequence: SequenceState) -> None:
        length, before = len(sequence.request.prompt), sequence.num_cached or 0
        self._stats.prefix_cache_queries += length * (sequence.num_cached is None)
        gained = max(0, sequence.num_computed - sequence.overtaken_at)
        sequence.num_cached = min(before + gained, length)
        self._stats.prefix_cache_hits += sequence.num_cached - before

    def _fit_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Drafts take only the rows and blocks that are left over.

        No cut may depend on a draft's later tokens, or it would bias a sampled one.
        """
        drafts = [chunk.draft for chunk in chunks]
        if self._pool.num_free < len(chunks):  # a draft needs at most one
            drafts = [
                draft.cut(len(one.blocks) * BLOCK_SIZE - end) for one, _, end, draft in chunks
            ]
        room = self._max_rows - sum([end - start for _, start, end, _ in chunks])
        if sum([len(draft.tokens) for draft in drafts]) > room:
            lengths = ByToken().share_out([draft.survival for draft in drafts], room)
            drafts = [draft.cut(length) for draft, length in zip(drafts, lengths, strict=True)]
        for index, draft in enumerate(drafts):
            sequence, start, end, _ = chunks[index]
            chunks[index], sequence.draft = Chunk(sequence, start, end, draft), NO_DRAFT
            if draft.tokens:
                self._pool.grow(sequence, end + len(draft.tokens))
        return chunks


def _seniority(sequence: SequenceState) -> tuple[bool, int, int]:
    return not sequence.keeps_its_blocks, sequence.request.priority, sequence.arrival


def _urgency(sequence: SequenceState) -> tuple[int, bool, int, int]:
    """Within a priority, first a stream that was interrupted, and then the shortest prompt."""
    num_known = sequence.num_computed if sequence.blocks else sequence.num_expected_hits
    is_new = len(sequence.tokens) == len(sequence.request.prompt)
    return sequence.request.priority, is_new, len(sequence.tokens) - num_known, sequence.arrival
