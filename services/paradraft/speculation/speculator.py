"""Gets each sequence its next draft, from the neural drafter or from lookup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from torch import Tensor

from paradraft.generation import MAX_DRAFT_TOKENS
from paradraft.sampling import Sampling
from paradraft.speculation.acceptance_watch import AcceptanceWatch
from paradraft.speculation.interface import (
    NO_DRAFT,
    Context,
    Draft,
    Drafter,
    DrafterSpec,
    DraftRequest,
)
from paradraft.speculation.lookup import Lookup

LOOKUP_LENGTH = 4  # when there is no neural drafter to take the length from
MIN_SURVIVAL = 0.1  # a draft token less likely than this costs more to verify than it saves
MAX_ROUND_ROWS = MAX_DRAFT_TOKENS + 1  # the most that one step commits to a sequence
MAX_EXTEND_BYTES = 16 * 2**20


class Target(NamedTuple):
    """A sequence that wants a draft."""

    sequence_id: int
    tokens: Sequence[int]  # committed; all but the last have hidden states
    sampling: Sampling
    room: int  # for draft tokens, before the sequence's limit
    read_states: Callable[[int, int], Tensor]  # of a range of positions, or of its known end


@dataclass
class _Progress:
    lookup: Lookup = field(default_factory=Lookup)
    epoch: int | None = None  # of the drafter that `num_sent` speaks of
    num_sent: int = 0


class Speculator:
    def __init__(
        self, drafter: Drafter | None, *, use_lookup: bool, fixed_length: int | None = None
    ) -> None:
        self._drafter = drafter
        self._use_lookup = use_lookup
        self._fixed_length = fixed_length
        self._progress: dict[int, _Progress] = {}
        self._spec: DrafterSpec | None = None
        self._watch = AcceptanceWatch()

    def begin_step(self) -> tuple[int, ...] | None:
        """The layers whose states the drafter wants from this step, or None while it is away."""
        self._spec = self._drafter.spec if self._drafter else None
        return self._spec.tap_layers if self._spec else None

    def propose(self, targets: Sequence[Target], vocab_size: int) -> list[Draft]:
        for target in targets:
            if target.sequence_id not in self._progress:
                self._progress[target.sequence_id] = _Progress()
        neural_drafts = self._ask_drafter(targets)

        drafts = []
        for target in targets:
            length = self._length_for(target)
            draft = neural_drafts.get(target.sequence_id, NO_DRAFT)
            candidates = [draft if _is_well_formed(draft, length, vocab_size) else NO_DRAFT]
            if draft.tokens:
                self._watch.observe(target.sequence_id, target.tokens, candidates[0])
            if self._use_lookup:
                lookup = self._progress[target.sequence_id].lookup
                candidates.append(lookup.draft(target.tokens, length))
            best = max(candidates, key=lambda candidate: sum(_survival(candidate)))
            drafts.append(best if self._fixed_length else _cut_unlikely_end(best))
        return drafts

    def release(self, sequence_id: int) -> None:
        self._watch.release(sequence_id)
        progress = self._progress.pop(sequence_id, None)
        if self._drafter and progress and progress.num_sent:
            self._drafter.release(sequence_id)

    def _length_for(self, target: Target) -> int:
        usual = self._spec.block_size if self._spec else LOOKUP_LENGTH
        return min(self._fixed_length or usual, target.room, MAX_DRAFT_TOKENS)

    def _ask_drafter(self, targets: Sequence[Target]) -> dict[int, Draft]:
        if self._drafter is None or self._spec is None:
            return {}
        requests, backlog, num_backlog_bytes = [], [], 0
        for target in targets:
            context = self._unsent_context(target, self._spec)
            if len(context.next_tokens) > MAX_ROUND_ROWS:
                # The newest row stays for the round. What does not fit waits for the next step.
                num_rows = (MAX_EXTEND_BYTES - num_backlog_bytes) // context.states[0].nbytes
                early, context = _split(context, min(num_rows, len(context.next_tokens) - 1))
                if early.next_tokens:
                    backlog.append(self._mark_sent(early))
                    num_backlog_bytes += early.states.nbytes
            if 0 < len(context.next_tokens) <= MAX_ROUND_ROWS:
                requests.append(DraftRequest(context, self._length_for(target), target.sampling))

        if backlog:
            self._drafter.extend(backlog)
        if not requests or self._drafter.spec != self._spec:  # still busy with the backlog, or lost
            return {}
        ids = [self._mark_sent(request.context).sequence_id for request in requests]
        return dict(zip(ids, self._drafter.draft(requests), strict=False))

    def _unsent_context(self, target: Target, spec: DrafterSpec) -> Context:
        progress = self._progress[target.sequence_id]
        if progress.epoch != spec.epoch:
            progress.epoch, progress.num_sent = spec.epoch, 0
        end = len(target.tokens) - 1
        states = target.read_states(max(progress.num_sent, end - spec.max_context), end)
        start = end - states.shape[0]
        return Context(target.sequence_id, start, states, target.tokens[start + 1 :])

    def _mark_sent(self, context: Context) -> Context:
        self._progress[context.sequence_id].num_sent = context.start + len(context.next_tokens)
        return context


def _split(context: Context, num_rows: int) -> tuple[Context, Context]:
    sequence_id, start, states, next_tokens = context
    return (
        Context(sequence_id, start, states[:num_rows], next_tokens[:num_rows]),
        Context(sequence_id, start + num_rows, states[num_rows:], next_tokens[num_rows:]),
    )


def _is_well_formed(draft: Draft, max_length: int, vocab_size: int) -> bool:
    return (
        len(draft.tokens) == len(draft.confidences) <= max_length
        and all(0 <= token < vocab_size for token in draft.tokens)
        and all(0 <= confidence <= 1 for confidence in draft.confidences)
    )


def _survival(draft: Draft) -> list[float]:
    """The chance that each token is accepted. They add up to the expected gain."""
    return list(accumulate(draft.confidences, mul))


def _cut_unlikely_end(draft: Draft) -> Draft:
    length = sum(chance >= MIN_SURVIVAL for chance in _survival(draft))
    return Draft(draft.tokens[:length], draft.confidences[:length], draft.source)
