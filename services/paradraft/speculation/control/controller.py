"""Decides whether to draft, how far, and which draft tokens a step verifies. No tensors."""

import math
from collections.abc import Sequence

from paradraft.core.generation import LONGEST_DRAFT, OffReason
from paradraft.speculation.control.account import ALLOWANCE, Account
from paradraft.speculation.control.budget import ByToken, Survival
from paradraft.speculation.control.costs import Load, RoundCosts, StepCosts, round_up
from paradraft.speculation.control.forecast import MIN_OFFERS, Forecast, count_passes
from paradraft.speculation.control.policy import Drafting, Plan, Step
from paradraft.speculation.control.reviews import Reviews, Verdict

# A pause is lasting after its wakeful steps. Under load, those return with each cycle.
WAKEFUL_STEPS, CYCLE_STEPS = 256, 2048
STEPS_OF_CONTEXT = 48  # in other lasting pauses, states are kept only so long before a probe
STALL, STEPS_TO_FORGET_A_STALL = 2, 8192  # a probe that takes so many steps may be a mishap
STEPS_BETWEEN_PLANS = 8  # while nothing is drafted and the batch stays the same
STEPS_BETWEEN_TRIALS = 50  # of another size, without which a wrong cost could stand for ever
TRIAL_SCALES = (0, 2, 0.5)
MIN_SURVIVAL = 0.05
MIN_GIVE_UP_BELOW, MAX_GIVE_UP_BELOW = 0.15, 0.9
PASSES_FOR_A_ROW = 2  # at the margin, every other draft turns out too unsure to verify
MAX_PRICED_SPEED_UP = 2.5  # more comes from copying, and says nothing of the next request
PASS_MEMORY = 0.9  # a round
READING_SHARE = 0.25  # of the plain time of the tokens to come, unless drafts should save less
STEPS_IN_A_TURN, STEPS_IN_A_LONE_TURN = 2, 4  # of a drafter's catching up, which streams wait for
INSTALMENT = 1 / 64  # of a prompt's reading, a step: it pays off over the whole answer
LOOKUP_RESERVE = 16  # plain steps that a lone sequence may save up, since its luck varies
SURE_LOOKUP = 0.71  # a match of five tokens
CROWDING = 0.2  # a sequence that ends early leaves a smaller batch, whose tokens cost more
SPEED_UP_MEMORY = 0.99  # a step


class LengthController:
    def __init__(self, step_costs: StepCosts, rows: ByToken | None = None) -> None:
        self._rows = rows or ByToken()
        self._step_costs = step_costs
        self._round_costs = RoundCosts(step_costs.predict(Load(1, 1, 0)))
        self._forecast = Forecast(step_costs, self._round_costs, self._rows)
        self._lookups_by_size: dict[int, Account] = {}
        self._lookups = self._lookup_account_for(1)
        self._rounds = Account(max_savings=2, stake=1, reserve=25, forgives=True)
        self._probes = Account(max_savings=0, stake=0)
        self._load, self._block_size = Load(0, 0, 0), 0
        self._reviews, self._verdict = Reviews(self._forecast), Verdict(0)
        self._last_budget = 0
        self._num_steps = self._num_probes = self._paused_since = self._next_pardon = 0
        self._num_prepaid = MIN_OFFERS  # the first probes, or those of a sequence read for them
        self._plan, self._drafting_seconds = Plan(), 0.0
        self._seconds_per_draft = self._unpaid_seconds = self._plain_seconds = 0.0
        self._plain_and_real_seconds = (0.0, 0.0)

    @property
    def speed_up(self) -> float:
        plain, real = self._plain_and_real_seconds
        return plain / real if real else 1

    @property
    def pause_reason(self) -> OffReason | None:
        return self._verdict.why_not or (None if self._rounds.is_open else "slow_drafter")

    @property
    def wants_states(self) -> bool:
        if self._verdict.why_not == "load" or self._num_steps - self._paused_since < WAKEFUL_STEPS:
            return self._is_awake
        return self._is_round_due(STEPS_OF_CONTEXT)

    def try_skip_step(self, num_sequences: int) -> bool:
        is_due = self._lookups.is_open or (self._block_size and self._is_round_due())
        is_settled = num_sequences == self._load.num_sequences and not self._reviews.is_in_lull
        if is_due or not is_settled or self._num_steps % STEPS_BETWEEN_PLANS == 0:
            return False
        for account in (self._lookups, self._rounds, self._probes):
            account.end_step(0)
        self._end_step(progress=1, cost=1)
        return True

    def plan(self, load: Load, block_size: int) -> Plan:
        self._load, self._block_size = load, block_size
        self._verdict = self._reviews.consult(load, block_size, self._num_steps)
        self._rounds.follow_load(load.num_sequences)
        may_resume = self.pause_reason in (None, "lookup_suffices") or self._reviews.is_in_lull
        if may_resume or not block_size:
            self._paused_since = self._num_steps
        self._lookups = self._lookup_account_for(load.num_sequences)

        round_length, is_probe, favoured = 0, False, self._verdict.round_length
        is_due = block_size and self._is_round_due()
        if is_due and favoured:
            self._num_prepaid = 0
            round_length = min(block_size, max(1, self._try_instead_of(favoured)))
        elif is_due:
            self._num_probes += 1  # of both extremes, since a short round may be far cheaper
            round_length, is_probe = (block_size if self._num_probes % 2 else 1), True
        lookup_length = LONGEST_DRAFT if round_length or self._lookups.is_open else 0
        self._plan = Plan(lookup_length, round_length, is_probe, MIN_SURVIVAL, SURE_LOOKUP)
        if round_length:
            self._plan = self._limit_round(self._plan)
        return self._plan

    def choose_lengths(self, survivals: Sequence[Survival], *, may_look_ahead: bool) -> list[int]:
        if not any(survivals):
            return [0] * len(survivals)
        if (trial := self._try_instead_of(self._last_budget)) != self._last_budget:
            return self._rows.share_out(survivals, trial)
        load, length = self._load, 0 if self._plan.is_probe else self._plan.round_length
        if may_look_ahead:  # where a draft ends depends on its tokens
            length = min(length, max([1, *map(len, survivals)]))
        round_seconds = self._round_costs.predict(load.num_drafting, length)
        self._last_budget, _ = self._rows.best_budget(
            survivals,
            load.num_sequences,
            self._step_costs.cautious_curve(load),
            round_seconds,
            may_look_ahead=may_look_ahead,
        )
        return self._rows.share_out(survivals, self._last_budget)

    def observe_drafting(self, drafting: Drafting) -> None:
        invested = 0 if self._plan.is_probe else drafting.reading_seconds
        self._drafting_seconds = drafting.seconds - invested
        self._unpaid_seconds += invested
        if self._plan.is_probe:
            self._pardon_stall(drafting)
        if self._plan.is_probe and not drafting.reading_seconds:
            self._num_prepaid = max(0, self._num_prepaid - 1)
        elif self._plan.is_probe and self._probes.is_open:
            self._num_prepaid = MIN_OFFERS
        if not drafting.offers:
            return
        num_passes = count_passes(drafting.offers)
        old, new = self._seconds_per_draft, drafting.pass_seconds / num_passes
        self._seconds_per_draft = new + PASS_MEMORY * (min(old or new, 2 * new) - new)
        self._forecast.remember(
            self._num_steps, drafting.offers, self._plan.round_length, self._block_size
        )
        size, is_probe = (len(drafting.offers), num_passes), self._plan.is_probe
        # A probe meets cold caches and busy cores, so it can only show that rounds are cheap.
        if not is_probe or drafting.round_seconds < self._round_costs.predict(*size):
            self._round_costs.learn(*size, drafting.round_seconds, at_once=is_probe)

    def observe_step(self, step: Step) -> None:
        load, plan = step.load, self._plan
        num_rows = step.model.num_verified + step.lookup.num_verified
        if step.seconds is not None:
            self._step_costs.learn(load, num_rows, step.seconds)
        plain = self._plain_seconds = self._step_costs.predict(load)
        row_cost = num_rows and (self._step_costs.predict(load, num_rows) / plain - 1) / num_rows
        worth = 1 / (load.num_sequences + CROWDING * (load.num_sequences - 1))  # of a token
        from_model, from_lookup = (
            worth * tally.num_accepted - row_cost * tally.num_verified
            for tally in (step.model, step.lookup)
        )
        overhead = self._drafting_seconds / plain
        if plan.round_length:
            from_model -= overhead
        elif plan.lookup_length:
            from_lookup -= overhead
        instalment = INSTALMENT * self._unpaid_seconds
        # Full cores leave little to find.
        self._probes.allowance = ALLOWANCE / math.sqrt(load.num_sequences)
        self._lookups.allowance = ALLOWANCE / load.num_sequences
        self._lookups.end_step(from_lookup)
        self._rounds.end_step((0 if plan.is_probe else from_model) - instalment / plain)
        self._probes.end_step(from_model if plan.is_probe else 0)  # good ones earn more
        self._unpaid_seconds = (self._unpaid_seconds - instalment) * self._rounds.is_open

        progress = 1 + (step.model.num_accepted + step.lookup.num_accepted) / load.num_sequences
        self._end_step(progress, cost=1 + row_cost * num_rows + overhead + instalment / plain)

    @property
    def _is_awake(self) -> bool:
        phase = (self._num_steps - self._paused_since) % CYCLE_STEPS
        return self._verdict.why_not != "load" or phase < WAKEFUL_STEPS

    def _is_round_due(self, within: int = 0) -> bool:
        """Or a probe, if rounds are not favoured."""
        if self._verdict.round_length:
            return self._rounds.opens_within(within)
        return self._is_awake and (self._probes.opens_within(within) or self._num_prepaid > 0)

    def _pardon_stall(self, probe: Drafting) -> None:
        """A lone one, since to pay for it would leave thousands of steps without evidence."""
        if probe.seconds - probe.reading_seconds > STALL * self._step_costs.predict(self._load):
            if self._num_steps >= self._next_pardon:
                self._drafting_seconds = probe.reading_seconds
            self._next_pardon = self._num_steps + STEPS_TO_FORGET_A_STALL

    def _end_step(self, progress: float, cost: float) -> None:
        """Both are in plain steps."""
        plain = self._plain_seconds
        old_plain, old_real = (SPEED_UP_MEMORY * total for total in self._plain_and_real_seconds)
        self._plain_and_real_seconds = (old_plain + progress * plain, old_real + cost * plain)
        self._plan, self._drafting_seconds = Plan(), 0.0
        self._num_steps += 1

    def _lookup_account_for(self, num_sequences: int) -> Account:
        """No forecast stops lookup, so each load must remember what it has lost there."""
        if (size := round_up(num_sequences)) not in self._lookups_by_size:
            savings = max(2, LOOKUP_RESERVE / size)
            self._lookups_by_size[size] = Account(max_savings=savings, stake=0.2, forgives=True)
        return self._lookups_by_size[size]

    def _limit_round(self, plan: Plan) -> Plan:
        """A draft ends when one more token would bring less than its pass and its row cost."""
        load = self._load
        plain = self._step_costs.predict(load)
        drafting_share = load.num_drafting / load.num_sequences
        passes = PASSES_FOR_A_ROW * self._seconds_per_draft / plain / drafting_share
        price = passes + self._step_costs.row_share(load.mean_context)
        price *= min(self.speed_up, MAX_PRICED_SPEED_UP)  # from steps to tokens
        saving = self._verdict.saving / drafting_share
        share = READING_SHARE if plan.is_probe else min(READING_SHARE, saving)
        turn = STEPS_IN_A_TURN if load.num_sequences > 1 else STEPS_IN_A_LONE_TURN
        return plan._replace(
            give_up_below=min(max(MIN_GIVE_UP_BELOW, price), MAX_GIVE_UP_BELOW),
            reading_per_token=share * plain / load.num_sequences,
            turn_seconds=turn * plain,
            is_prepaid=plan.is_probe and self._num_prepaid > 0,
        )

    def _try_instead_of(self, usual: int) -> int:
        number, phase = divmod(self._num_steps + 1, STEPS_BETWEEN_TRIALS)
        scale = TRIAL_SCALES[number % len(TRIAL_SCALES)]
        return usual if phase else int(scale * max(1, usual))
