"""Gets each sequence its next draft, from the neural drafter, a local source or its grammar."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paradraft.core.deployment import DrafterChoice
from paradraft.core.durations import Durations
from paradraft.core.generation import LONGEST_DRAFT, OffReason
from paradraft.speculation.control.acceptance_watch import AcceptanceWatch
from paradraft.speculation.control.budget import Survival, worth
from paradraft.speculation.control.calibrator import Calibrator, Guess
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.forecast import Offer
from paradraft.speculation.control.policy import Drafting, LengthPolicy, Plan
from paradraft.speculation.interface import NO_DRAFT, Draft, DrafterSpec, DraftInput
from paradraft.speculation.recording import Ended
from paradraft.speculation.sources import LOCAL_SOURCES
from paradraft.speculation.sources.grammar import cut_to_grammar, with_forced_tokens
from paradraft.speculation.sources.model import NO_ROUND, ModelDrafts, Round, RoundCost

# An agent's turns are mostly short or copied, and too few tokens are left to repay reading them.
STEPS_BEFORE_READING_AN_AGENT = 64
STEPS_TO_AWAIT_A_DRAFTER = 2048  # which is enough for a restart

_NO_GUESS = Guess(NO_DRAFT, (), ())


class SpeculationStatus(NamedTuple):
    drafter_available: bool = False
    drafter_misses: int = 0
    speed_up: float | None = None
    off_reason: OffReason | None = "no_drafter"
    rounds: Durations | None = None
    choice: DrafterChoice = DrafterChoice("")
    drafter_pid: int = 0
    drafter_node: str = ""
    guesses: int = 0  # first draft tokens, verified or not
    right_guesses: int = 0


@dataclass(slots=True)
class _Progress:
    position: int = 0  # that the guesses start at
    by_model: Guess = _NO_GUESS
    by_source: Sequence[Guess] = ()
    num_unsure_steps: int = 0


def _choose(by_model: Draft, local: Sequence[Guess]) -> tuple[Draft, Survival, Survival]:
    """The best of a sequence's drafts, and the survivals of the model's and the best local one."""
    best, model_survival, survival = NO_DRAFT, by_model.survival, list[float]()
    for guess in local:
        if _is_better(own := guess.draft.survival, survival):
            best, survival = guess.draft, own
    if by_model.distributions:  # its later chances would give away its first token
        is_beaten = _first_chance(best) > _first_chance(by_model)
    else:
        is_beaten = _is_better(survival, model_survival)
    return best if is_beaten else by_model, model_survival, survival


def _is_better(one: Survival, other: Survival) -> bool:
    if not (one and other):
        return bool(one)
    return (worth(one), one[0]) > (worth(other), other[0])


def _first_chance(draft: Draft) -> float:
    return draft.confidences[0] if draft.confidences else -1


class Speculator:
    def __init__(
        self, policy: LengthPolicy, rounds: ModelDrafts | None, *, use_lookup: bool
    ) -> None:
        self.policy = policy
        self.round_cost = RoundCost()
        self._rounds = rounds
        self._sources = [kind() for kind in LOCAL_SOURCES if use_lookup or not kind.is_lookup]
        self._calibrator = Calibrator()
        self._watch = AcceptanceWatch()
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._spec: DrafterSpec | None = None
        self._round_times = Durations()
        self._is_idle, self._num_steps_away = False, 0
        self._rng = random.Random(0)
        self._probed: int | None = None

    def status(self) -> SpeculationStatus:
        """Any thread may ask."""
        if not self._rounds:
            return SpeculationStatus(speed_up=self.policy.speed_up)
        drafter, policy = self._rounds.drafter, self.policy
        is_available = drafter.is_available
        reason: OffReason | None = policy.pause_reason if is_available else "drafter_unavailable"
        return SpeculationStatus(
            *(is_available, drafter.num_misses, policy.speed_up, reason, self._round_times),
            guesses=self._watch.guesses,
            right_guesses=self._watch.right_guesses,
        )

    def begin_step(self) -> tuple[int, ...] | None:
        """The layers whose states the drafter wants from this step, or None while it is away."""
        self._spec = self._rounds.drafter.spec if self._rounds else None
        self._num_steps_away = 0 if self._spec else self._num_steps_away + 1
        return self._spec.tap_layers if self._spec else None

    @property
    def wants_states(self) -> bool:
        """Those of a short absence are kept, so that the drafter can catch up."""
        return self._num_steps_away < STEPS_TO_AWAIT_A_DRAFTER and self.policy.wants_states

    def try_skip_step(self, num_sequences: int) -> bool:
        """Just to find that nothing is to be drafted takes several percent of a GPU's step."""
        if is_skipped := self._is_idle and self.policy.try_skip_step(num_sequences):
            self._calibrator.next_step()
        return is_skipped

    def propose(self, targets: Sequence[DraftInput], load: Load) -> list[Draft]:
        """While the verifier has prompts to finish, a language model reads none."""
        began = time.perf_counter()
        self.round_cost = RoundCost()
        plan = self.policy.plan(load, self._spec.block_size if self._spec else 0)
        briefs = (target.brief for target in targets)
        if not plan.lookup_length and any(one.prediction or one.call_outlines for one in briefs):
            plan = plan._replace(lookup_length=LONGEST_DRAFT)  # whatever lookup has lost lately
        self._calibrator.next_step()
        has_work = plan.round_length or plan.lookup_length
        has_grammar = any(target.grammar for target in targets)
        was_idle, self._is_idle = self._is_idle, not (has_work or has_grammar)
        if was_idle and self._is_idle:  # no guess to judge, and none to make
            return [NO_DRAFT] * len(targets)
        pairs = list(zip(targets, self._draft_locally(targets, plan), strict=True))
        unsure = [target for target, local in pairs if not self._is_sure(target, local, plan)]
        if self._spec and not self._spec.tap_layers:
            unsure = list(filter(self._is_worth_reading, unsure))
            plan = plan._replace(reading_per_token=0) if load.has_prompts else plan
        if plan.is_probe and unsure and self._spec:
            stays = plan.is_prepaid or not self._spec.tap_layers
            unsure = [self._choose_probe(unsure, targets if stays else ())]
        round_ = self._run_round(unsure, plan, is_alone=load.num_sequences == 1)
        if round_.drafts:
            self._round_times.add(round_.seconds)

        drafts, offers = [], []
        for target, local in pairs:
            by_model = round_.drafts.get(target.sequence_id, NO_DRAFT)
            progress = self._guess(target, cut_to_grammar(by_model, target.grammar), local, plan)
            best, model_survival, local_survival = _choose(
                progress.by_model.draft, progress.by_source
            )
            if target.grammar:
                length = min(plan.lookup_length or LONGEST_DRAFT, target.room)
                best = with_forced_tokens(best, target.grammar, length)
            drafts.append(best)
            if target.sequence_id in round_.drafts:
                offers.append(Offer(model_survival, local_survival, len(by_model.tokens)))
        drafts = self._cut(targets, drafts, plan)
        seconds = time.perf_counter() - began
        catching_up = round_.reading_seconds + round_.backlog_seconds
        self.policy.observe_drafting(
            Drafting(seconds, round_.seconds, offers, catching_up, round_.pass_seconds)
        )
        return drafts

    def remember(self, ended: Ended) -> None:
        for source in self._sources:
            source.remember(ended)
        if self._rounds:
            self._rounds.answer_lengths.add(len(ended.answer))

    def release(self, sequence_id: int) -> None:
        self._progress.pop(sequence_id, None)
        for source in self._sources:
            source.release(sequence_id)
        if self._rounds:
            self._rounds.release(sequence_id)

    def _draft_locally(self, targets: Sequence[DraftInput], plan: Plan) -> list[list[Draft]]:
        """For each sequence, the drafts of those sources that have one."""
        found: list[list[Draft]] = [[] for _ in targets]
        for source in self._sources if plan.lookup_length else ():
            drafts = source.propose(targets, plan.lookup_length)
            for own, target, draft in zip(found, targets, drafts, strict=True):
                if draft.tokens and (allowed := cut_to_grammar(draft, target.grammar)).tokens:
                    own.append(allowed)
        return found

    def _is_sure(self, target: DraftInput, local: list[Draft], plan: Plan) -> bool:
        sure = [draft for draft in local if draft.confidences[0] >= plan.sure_lookup]
        return bool(sure) and not all(
            self._calibrator.is_discredited(draft, is_greedy=target.sampling.is_greedy)
            for draft in sure
        )

    def _is_worth_reading(self, unsure: DraftInput) -> bool:
        """For a language model, which must go through the prompt before it can draft."""
        progress = self._progress[unsure.sequence_id]
        progress.num_unsure_steps += 1
        is_long = progress.num_unsure_steps > STEPS_BEFORE_READING_AN_AGENT
        return is_long or not unsure.brief.call_outlines

    def _run_round(self, targets: Sequence[DraftInput], plan: Plan, *, is_alone: bool) -> Round:
        if not (targets and plan.round_length and self._rounds and self._spec):
            return NO_ROUND
        began = time.perf_counter()
        give_up_below = self._calibrator.as_claimed("model", plan.give_up_below)
        plan = plan._replace(give_up_below=give_up_below)
        round_ = self._rounds.run(targets, self._spec, plan, is_alone=is_alone)
        own = round_.pass_seconds + round_.reading_seconds
        self.round_cost = RoundCost(time.perf_counter() - began - own, own)
        return round_

    def _choose_probe(
        self, unsure: Sequence[DraftInput], may_stay_with: Sequence[DraftInput]
    ) -> DraftInput:
        """To move to another sequence, the drafter must catch up with that one."""
        known = [one for one in may_stay_with if one.sequence_id == self._probed]
        chosen = self._rng.choice(known or unsure)
        self._probed = chosen.sequence_id
        return chosen

    def _guess(
        self, target: DraftInput, by_model: Draft, local: list[Draft], plan: Plan
    ) -> _Progress:
        """Judges the sequence's last guesses, and makes the next."""
        progress = self._progress[target.sequence_id]
        if truth := target.tokens[progress.position :]:
            for guess in (progress.by_model, *progress.by_source):
                guess.judge(truth)
            if guessed := progress.by_model.draft.tokens:
                is_paused = self.policy.pause_reason == "low_acceptance"
                self._watch.count(
                    is_right=guessed[0] == truth[0],
                    is_paused=is_paused,
                    is_fair=target.is_foreseeable,
                )

        calibrate, is_greedy = self._calibrator.calibrate, target.sampling.is_greedy
        rival, agreed = max(local, key=_first_chance).tokens if local else (), by_model.tokens
        if by_model.distributions:  # a sampled token must stay unseen
            rival = agreed = ()
        progress.position, least = len(target.tokens), plan.min_survival
        progress.by_model = (
            calibrate(by_model, rival, is_greedy=is_greedy, min_survival=least)
            if by_model.tokens
            else _NO_GUESS
        )
        progress.by_source = [
            calibrate(draft, agreed, is_greedy=is_greedy, min_survival=least) for draft in local
        ]
        return progress

    def _cut(self, targets: Sequence[DraftInput], drafts: list[Draft], plan: Plan) -> list[Draft]:
        lengths = self.policy.choose_lengths(
            [draft.survival for draft in drafts],
            may_look_ahead=not any(draft.distributions for draft in drafts),
        )
        for index, (target, draft) in enumerate(zip(targets, drafts, strict=True)):
            progress = self._progress[target.sequence_id]
            if progress.by_model.draft.distributions:
                # Without shared noise, only a token that is verified tells how good it was.
                if plan.is_probe and draft.distributions:
                    lengths[index] = max(1, lengths[index])
                records = progress.by_model.records[: lengths[index] if draft.distributions else 0]
                progress.by_model = progress.by_model._replace(records=records)
        return list(map(Draft.cut, drafts, lengths))
