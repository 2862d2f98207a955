"""Whether rounds pay at each load, and how long they should be. A review takes milliseconds."""

from typing import NamedTuple

from paradraft.core.generation import OffReason
from paradraft.speculation.control.costs import Load, StepCosts
from paradraft.speculation.control.forecast import Forecast

STEPS_BETWEEN_REVIEWS = 192  # and fewer at first, while the costs are little known
PROBES_BETWEEN_REVIEWS = 2
ROUND_LENGTHS = (1, 2, 3, 4, 6, 8, 12)  # and the drafter's block
MIN_GAIN = 0.02  # the drafter must read each prompt. To resume, it must do so for several at once
MAX_GAIN_TO_RESUME = 0.08


class Verdict(NamedTuple):
    round_length: int
    why_not: OffReason | None = None
    row_share: float = 0  # StepCosts has its meaning
    step: int = 0  # when it was made
    num_offers: int = 0  # that had been seen by then


class Reviews:
    def __init__(self, forecast: Forecast, step_costs: StepCosts) -> None:
        self._forecast, self._step_costs = forecast, step_costs
        self._verdicts: dict[tuple[int, int, bool, int], Verdict] = {}
        self._are_rounds_on = True

    def consult(self, load: Load, block_size: int, step: int) -> Verdict:
        if not (block_size and self._forecast.has_evidence):
            return Verdict(block_size, None, self._step_costs.row_share(load.mean_context))
        key = load.num_sequences, load.num_drafting, load.has_prompts, block_size
        verdict = self._verdicts.get(key)
        if not (verdict and self._holds(verdict, step)):
            self._verdicts = {k: one for k, one in self._verdicts.items() if self._holds(one, step)}
            verdict = self._verdicts[key] = self._review(load, block_size, step)
        self._are_rounds_on = bool(verdict.round_length)
        return verdict

    def _holds(self, verdict: Verdict, step: int) -> bool:
        has_news = self._forecast.num_seen - verdict.num_offers >= PROBES_BETWEEN_REVIEWS
        may_be_wrong = has_news and verdict.why_not not in (None, "load")
        return not may_be_wrong and step - verdict.step < min(
            verdict.step / 2, STEPS_BETWEEN_REVIEWS
        )

    def _review(self, load: Load, block_size: int, step: int) -> Verdict:
        forecast = self._forecast
        lengths = [*(length for length in ROUND_LENGTHS if length < block_size), block_size]
        rates = {n: forecast.tokens_per_second(load, n) for n in (0, *lengths)}
        to_resume = min(MIN_GAIN * load.num_drafting, MAX_GAIN_TO_RESUME)
        rates[0] *= 1 + (MIN_GAIN if self._are_rounds_on else to_resume)
        rates[0] *= 1 - forecast.doubt  # probes are too rare to undo a hasty pause
        length = max(rates, key=lambda length: rates[length])
        why_not = None if length else forecast.explain_pause(load, lengths)
        row_share = self._step_costs.row_share(load.mean_context)
        return Verdict(length, why_not, row_share, step, forecast.num_seen)
