"""One round with the neural drafter. Only well-formed drafts come out of it."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paradraft.speculation.control.answer_lengths import FIRST_GUESS, AnswerLengths
from paradraft.speculation.control.policy import Plan
from paradraft.speculation.interface import (
    NO_DRAFT,
    Context,
    Distribution,
    Draft,
    Drafter,
    DrafterSpec,
    DraftInput,
    DraftRequest,
)
from paradraft.speculation.sources.context_sync import ContextSync

ROW_MEMORY = 0.9995  # at each use, or one slow backlog could be the last


class Round(NamedTuple):
    drafts: dict[int, Draft]  # by sequence
    seconds: float  # without handing over a backlog, or reading
    pass_seconds: float  # of those, the drafter's own
    reading_seconds: float = 0
    backlog_seconds: float = 0


class RoundCost(NamedTuple):
    """In seconds. The hop has any backlog and missed deadline in it."""

    hop: float = 0
    draft_pass: float = 0


NO_ROUND = Round({}, 0, 0)


class ModelDrafts:
    def __init__(
        self, drafter: Drafter, vocab_size: int, *, is_probabilistic: bool = False
    ) -> None:
        self.drafter = drafter
        self.answer_lengths = AnswerLengths()
        self._sync = ContextSync(drafter)
        self._vocab_size = vocab_size
        self._is_probabilistic = is_probabilistic
        self._row_seconds = 0.0  # of the latest backlog that a step waited for

    def run(
        self, targets: Sequence[DraftInput], spec: DrafterSpec, plan: Plan, *, is_alone: bool
    ) -> Round:
        """A backlog travels beside the next step, if it can and would hold up others."""
        if not (is_alone or plan.is_probe or self.drafter.reads_beside):
            targets = [one for one in targets if self._repays_backlog(one, spec, plan)]
        began = time.perf_counter()
        self.drafter.await_backlog()
        max_rows = plan.turn_seconds / self._row_seconds if self._row_seconds else math.inf
        backlog, contexts = self._sync.gather(targets, spec, max_rows)
        if self.drafter.reads_beside and not (is_alone or plan.is_probe):
            behind = {context.sequence_id for context in backlog}
            ready = [context for context in contexts if context.sequence_id not in behind]
            round_ = self._draft(targets, ready, spec, plan)
            self._hand_over(backlog, spec)
            return round_
        num_rows = 0
        while self._hand_over(backlog, spec):
            self.drafter.await_backlog()
            num_rows += sum(len(context.next_tokens) for context in backlog)
            # For a lone sequence, drafts are worth more than the steps that its prompt holds up.
            if contexts or plan.is_probe or not is_alone:
                break
            backlog, contexts = self._sync.gather(targets, spec)
        if waited := (time.perf_counter() - began) * bool(num_rows):
            self._row_seconds = min(waited / num_rows, 2 * self._row_seconds or math.inf)
        return self._draft(targets, contexts, spec, plan)._replace(backlog_seconds=waited)

    def release(self, sequence_id: int) -> None:
        self._sync.release(sequence_id)

    def _repays_backlog(self, target: DraftInput, spec: DrafterSpec, plan: Plan) -> bool:
        """A language model judges that for itself."""
        if not (spec.tap_layers and (num_rows := self._sync.count_backlog(target, spec))):
            return True
        worth = plan.reading_per_token * self._expect_tokens(target, plan)
        self._row_seconds *= ROW_MEMORY
        return num_rows * self._row_seconds <= worth

    def _hand_over(self, backlog: list[Context], spec: DrafterSpec) -> bool:
        if not backlog or self.drafter.spec != spec:
            return False
        self._sync.mark_sent(backlog)
        self.drafter.extend(backlog)
        return True

    def _draft(
        self, targets: Sequence[DraftInput], contexts: list[Context], spec: DrafterSpec, plan: Plan
    ) -> Round:
        if not contexts or self.drafter.spec != spec:  # still busy with a backlog, or lost
            return NO_ROUND
        began = time.perf_counter()
        self._sync.mark_sent(contexts)
        by_id = {target.sequence_id: target for target in targets}
        requests = [
            self._ask(by_id[context.sequence_id], context, spec, plan) for context in contexts
        ]
        replies = zip(requests, self.drafter.draft(requests), strict=False)
        drafts = {asked.context.sequence_id: self._vet(draft, asked) for asked, draft in replies}
        if self.drafter.spec != spec:
            return NO_ROUND
        if not spec.tap_layers:  # it is still reading those, which says nothing of its drafts
            drafts = {key: draft for key, draft in drafts.items() if draft.tokens}
        elapsed = time.perf_counter() - began
        reading = _if_possible(self.drafter.reading_seconds, elapsed)
        seconds = elapsed - reading
        return Round(drafts, seconds, _if_possible(self.drafter.pass_seconds, seconds), reading)

    def _ask(
        self, target: DraftInput, context: Context, spec: DrafterSpec, plan: Plan
    ) -> DraftRequest:
        sampling, limits = target.sampling, (math.inf, math.inf)
        if not spec.tap_layers:
            limits = plan.reading_per_token * self._expect_tokens(target, plan), plan.turn_seconds
        length = min(plan.round_length, target.room)
        request = DraftRequest(context, length, sampling, False, plan.give_up_below, *limits)
        if not self._is_probabilistic or target.is_seeded or sampling.is_greedy or target.grammar:
            return request
        # Rejection sampling needs draws independent of the verifier's, and of earlier rounds'.
        sampling = replace(sampling, seed=random.getrandbits(64))
        return request._replace(sampling=sampling, wants_distributions=True, give_up_below=0)

    def _expect_tokens(self, target: DraftInput, plan: Plan) -> float:
        num_generated = len(target.tokens) - target.brief.num_prompt_tokens
        expected = FIRST_GUESS if plan.is_probe else self.answer_lengths.expect_after(num_generated)
        return max(1, min(expected, target.brief.max_tokens - num_generated))

    def _vet(self, draft: Draft, request: DraftRequest) -> Draft:
        tokens, confidences, source, distributions = draft
        if not (
            len(tokens) == len(confidences) <= request.num_tokens
            and len(distributions) == len(tokens) * request.wants_distributions
            and (not distributions or all(map(self._could_give, distributions, tokens)))
        ):
            return NO_DRAFT
        for token, confidence in zip(tokens, confidences, strict=True):
            if not (0 <= token < self._vocab_size and 0 <= confidence <= 1):
                return NO_DRAFT
        return draft if source == "model" else draft._replace(source="model")

    def _could_give(self, distribution: Distribution, token: int) -> bool:
        tokens, probabilities = distribution
        return (
            len(set(tokens)) == len(tokens) == len(probabilities)
            and token in tokens
            and 0 <= min(tokens) <= max(tokens) < self._vocab_size
            and min(probabilities) > 0
            and math.isclose(sum(probabilities), 1, abs_tol=1e-4)  # which NaN fails too
        )


def _if_possible(claimed_seconds: float, at_most: float) -> float:
    return claimed_seconds if 0 <= claimed_seconds <= at_most else 0
