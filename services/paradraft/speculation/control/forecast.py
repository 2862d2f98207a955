"""What drafting would bring at any load, by replaying the latest drafts at today's costs."""

from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

from paradraft.core.generation import OffReason
from paradraft.speculation.control.budget import ByToken, Survival, worth
from paradraft.speculation.control.costs import Load, RoundCosts, StepCosts

MIN_OFFERS, MAX_OFFERS = 12, 96
MAX_AGE = 300  # in steps. Probes are rare, and must not have to outnumber old offers
POOR_GAIN = 0.3  # tokens a draft
FIRST_DOUBT, OFFERS_IN_DOUBT = 0.12, 2 * MAX_OFFERS


class Offer(NamedTuple):
    """A sequence's two drafts in one round."""

    model: Survival
    lookup: Survival
    num_drafted: int  # by the model, with any tokens too unlikely to be among these

    def best(self, round_length: int) -> Survival:
        return max(self.model[:round_length], self.lookup, key=worth)


def count_passes(offers: Sequence[Offer]) -> int:
    """A round goes on until its last draft gives up."""
    return max(1, *(offer.num_drafted for offer in offers))


class Forecast:
    def __init__(self, step_costs: StepCosts, round_costs: RoundCosts, rows: ByToken) -> None:
        self._rows = rows
        self._step_costs = step_costs
        self._round_costs = round_costs
        self._offers: deque[tuple[int, Offer]] = deque(maxlen=MAX_OFFERS)
        self.num_seen = 0

    @property
    def has_evidence(self) -> bool:
        return len(self._offers) >= MIN_OFFERS

    @property
    def doubt(self) -> float:
        """By what share rounds may be better than they look, until drafts have been calibrated."""
        return FIRST_DOUBT * max(0, 1 - self.num_seen / OFFERS_IN_DOUBT)

    def remember(
        self, step: int, offers: Sequence[Offer], round_length: int, block_size: int
    ) -> None:
        self.num_seen += len(offers)
        for model, lookup, num_drafted in offers:
            # One that ended by itself would end there in a longer round too.
            whole = model if len(model) < round_length else _extrapolate(model, block_size)
            passes = num_drafted if num_drafted < round_length else block_size
            self._offers.append((step, Offer(whole, lookup, passes)))
        while len(self._offers) > MIN_OFFERS and self._offers[0][0] < step - MAX_AGE:
            self._offers.popleft()

    def tokens_per_second(self, load: Load, round_length: int) -> float:
        """A length of 0 is no round at all, which leaves lookup."""
        step_seconds = cache(self._step_costs.cautious_curve(load))
        round_with = cache(partial(self._round_costs.predict, load.num_drafting))
        offers = cycle([offer for _, offer in self._offers])
        tokens = seconds = 0.0
        for _ in range(0, len(self._offers), load.num_drafting):
            batch = list(islice(offers, load.num_drafting))
            survivals = [offer.best(round_length) for offer in batch]
            round_seconds = round_with(min(round_length, count_passes(batch)))
            num_rows, expected = self._rows.best_budget(
                survivals, load.num_sequences, step_seconds, round_seconds
            )
            tokens, seconds = tokens + expected, seconds + round_seconds + step_seconds(num_rows)
        return tokens / seconds

    def explain_pause(self, load: Load, lengths: Sequence[int]) -> OffReason:
        offers = [offer for _, offer in self._offers]
        if fmean(sum(offer.model) for offer in offers) < POOR_GAIN:
            return "low_acceptance"
        if load.num_sequences > 1:
            alone = Load(1, 1, load.mean_context)
            without = self.tokens_per_second(alone, 0)
            if any(self.tokens_per_second(alone, length) > without for length in lengths):
                return "load"
        added = fmean(sum(offer.best(lengths[-1])) - sum(offer.lookup) for offer in offers)
        return "lookup_suffices" if added < POOR_GAIN else "slow_drafter"


def _extrapolate(survival: Survival, length: int) -> Survival:
    """Takes a short draft to go on as it ended, or longer rounds could never look better."""
    extended = [1.0, *survival]
    while len(survival) and len(extended) <= length and extended[-1] > 0.05:
        extended.append(extended[-1] ** 2 / extended[-2])
    return extended[1:]
