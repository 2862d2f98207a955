"""Gives the drafter the states or tokens that it lacks, after a prompt, a pause or a restart."""

import math
from collections.abc import Sequence

from paradraft.core.generation import LONGEST_DRAFT
from paradraft.speculation.interface import Context, Drafter, DrafterSpec, DraftInput
from paradraft.speculation.states import NO_STATES

MAX_ROUND_ROWS = LONGEST_DRAFT + 1  # the most that one step commits to a sequence
MIN_ROWS_AFTER_A_GAP = 32  # in an answer. From fewer, drafts are too poor to pay for a round
MIN_BACKLOG_ROWS = 128  # in a step, however little time it has for them
MAX_EXTEND_BYTES = 16 * 2**20
MAX_DIRECT_BYTES = 128 * 2**20  # likewise, if no message carries them. That keeps up with prefill
MAX_ROUND_BYTES = 48 * 2**20  # of states, so that a round fits a message
MAX_ROUND_TOKENS = 2**22  # likewise, where no layer is tapped


class ContextSync:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._epoch: int | None = None  # of the drafter that `_num_sent` speaks of
        self._num_sent: dict[int, int] = {}

    def gather(
        self, targets: Sequence[DraftInput], spec: DrafterSpec, max_rows: float = math.inf
    ) -> tuple[list[Context], list[Context]]:
        """A backlog to hand over first, and the contexts that then fit a round."""
        if self._epoch != spec.epoch:
            self._epoch, self._num_sent = spec.epoch, {}
        if not spec.tap_layers:
            return [], self._gather_tokens(targets)
        backlog, ready, row_bytes, num_backlog_rows, num_round_rows = [], [], 0, 0, 0
        is_full, limit = False, MAX_DIRECT_BYTES if self._drafter.reads_beside else MAX_EXTEND_BYTES
        fewest = min(MIN_ROWS_AFTER_A_GAP, spec.max_context)
        max_rows = math.inf if self._drafter.reads_beside else max(max_rows, MIN_BACKLOG_ROWS)
        for target in targets:
            num_sent, end = self._num_sent.get(target.sequence_id, 0), len(target.tokens) - 1
            if is_full and end - num_sent > MAX_ROUND_ROWS:
                continue
            states = target.read_states(max(num_sent, end - spec.max_context), end)
            start, row_bytes = end - len(states.places), row_bytes or states.row_bytes
            if start > max(num_sent, target.brief.num_prompt_tokens, end - fewest):
                continue
            context = Context(target.sequence_id, start, states, target.tokens[start + 1 :])
            if end - start > MAX_ROUND_ROWS:
                # The newest row stays for the round. What does not fit waits for the next call.
                room = int(min(limit // row_bytes, max_rows)) - num_backlog_rows
                is_full = room < end - start - 1
                early, context = split_context(context, min(room, end - start - 1))
                if early.next_tokens:
                    backlog.append(early)
                    num_backlog_rows += len(early.next_tokens)
            if 0 < len(context.next_tokens) <= MAX_ROUND_ROWS:
                num_round_rows += len(context.next_tokens)
                if num_round_rows * row_bytes <= MAX_ROUND_BYTES:
                    ready.append(context)
        return backlog, ready

    def count_backlog(self, target: DraftInput, spec: DrafterSpec) -> int:
        num_sent = self._num_sent.get(target.sequence_id, 0) if self._epoch == spec.epoch else 0
        num_rows = min(len(target.tokens) - 1 - num_sent, spec.max_context)
        return num_rows if num_rows > MAX_ROUND_ROWS else 0

    def mark_sent(self, contexts: Sequence[Context]) -> None:
        for context in contexts:
            self._num_sent[context.sequence_id] = context.anchor

    def release(self, sequence_id: int) -> None:
        if self._num_sent.pop(sequence_id, None):
            self._drafter.release(sequence_id)

    def _gather_tokens(self, targets: Sequence[DraftInput]) -> list[Context]:
        contexts, room = [], MAX_ROUND_TOKENS
        for target in targets:
            start, salt = self._num_sent.get(target.sequence_id, 0), target.brief.cache_salt
            if 0 < len(news := target.tokens[start + 1 :]) <= room:
                opening = () if start else (target.tokens[0], salt)
                contexts.append(Context(target.sequence_id, start, NO_STATES, news, *opening))
                room -= len(news)
        return contexts


def split_context(context: Context, num_rows: int) -> tuple[Context, Context]:
    sequence_id, start, states, next_tokens, *_ = context
    early, late = (
        states._replace(places=places)
        for places in (states.places[:num_rows], states.places[num_rows:])
    )
    return (
        Context(sequence_id, start, early, next_tokens[:num_rows]),
        Context(sequence_id, start + num_rows, late, next_tokens[num_rows:]),
    )
