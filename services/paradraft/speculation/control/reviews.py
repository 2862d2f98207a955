"""Whether rounds pay at each load, and how long they should be. A review takes milliseconds."""

from typing import NamedTuple

from paradraft.core.generation import OffReason
from paradraft.speculation.control.costs import Load, round_up
from paradraft.speculation.control.forecast import Forecast

STEPS_BETWEEN_REVIEWS = 192  # and fewer at first, while the costs are little known
PROBES_BETWEEN_REVIEWS = 2
ROUND_LENGTHS = (1, 2, 3, 4, 6, 8, 12)  # and the drafter's block
MAX_LOAD_ON_TRUST = 2  # beyond it, probes must first show that rounds pay
SHORT_PAUSE, LULL = 16, 8  # steps. After a longer pause, rounds must look good for a whole lull
# What rounds must gain, because the drafter must read each prompt, and to resume, several at once.
GAIN_PER_SEQUENCE, MAX_GAIN, GAIN_TO_RESUME = 0.01, 0.04, 0.01


class Verdict(NamedTuple):
    round_length: int
    why_not: OffReason | None = None
    saving: float = 1  # the share of time that rounds should save
    step: int = 0  # when it was made
    num_offers: int = 0  # that had been seen by then


class _Case(NamedTuple):
    num_sequences: int
    num_drafting: int
    has_prompts: bool
    block_size: int

    @classmethod
    def of(cls, load: Load, block_size: int) -> "_Case":
        """In a burst the numbers change with each prompt, and a review of each would not pay."""
        sizes = load.num_sequences, load.num_drafting
        num_sequences, num_drafting = map(round_up, sizes) if load.has_prompts else sizes
        return cls(num_sequences, num_drafting, load.has_prompts, block_size)

    @property
    def drafting_share(self) -> float:
        return self.num_drafting / self.num_sequences

    def is_no_easier_than(self, other: "_Case") -> bool:
        is_busier = (
            self.num_sequences >= other.num_sequences and self.has_prompts >= other.has_prompts
        )
        drafts_no_more = self.drafting_share <= other.drafting_share
        return is_busier and drafts_no_more and self.block_size == other.block_size


class Reviews:
    def __init__(self, forecast: Forecast) -> None:
        self.is_in_lull = False
        self._forecast = forecast
        self._verdicts: dict[_Case, Verdict] = {}
        self._refusal, self._lull_left, self._last_drafted = Verdict(0), 0, 0

    def consult(self, load: Load, block_size: int, step: int) -> Verdict:
        """A load dips between two requests, and catching up just for that would not pay."""
        verdict = self._find(load, block_size, step)
        is_soon = step - self._last_drafted > SHORT_PAUSE and self._lull_left > 0
        self._lull_left = LULL if verdict.why_not else self._lull_left - 1
        self.is_in_lull = is_soon and bool(verdict.round_length)
        if verdict.why_not:
            self._refusal = verdict
        elif not is_soon:
            self._last_drafted = step
        return self._refusal if self.is_in_lull else verdict

    def _find(self, load: Load, block_size: int, step: int) -> Verdict:
        if not (block_size and self._forecast.has_evidence):
            is_trusted = not block_size or load.num_sequences <= MAX_LOAD_ON_TRUST
            return Verdict(block_size) if is_trusted else Verdict(0, "load")
        case = _Case.of(load, block_size)
        if (old := self._verdicts.get(case)) and self._holds(old, step):
            return old
        self._verdicts = {key: one for key, one in self._verdicts.items() if self._holds(one, step)}
        too_busy = (
            one
            for key, one in self._verdicts.items()
            if one.why_not == "load" and case.is_no_easier_than(key)
        )
        were_on = bool(old and old.round_length)
        self._verdicts[case] = next(too_busy, None) or self._review(load, block_size, step, were_on)
        return self._verdicts[case]

    def _holds(self, verdict: Verdict, step: int) -> bool:
        has_news = self._forecast.num_seen - verdict.num_offers >= PROBES_BETWEEN_REVIEWS
        may_be_wrong = has_news and verdict.why_not not in (None, "load")
        return not may_be_wrong and step - verdict.step < min(
            verdict.step / 2, STEPS_BETWEEN_REVIEWS
        )

    def _review(self, load: Load, block_size: int, step: int, were_on: bool) -> Verdict:
        forecast = self._forecast
        lengths = [*(length for length in ROUND_LENGTHS if length < block_size), block_size]
        rates, latest = {0: forecast.tokens_per_second(load, 0)}, 0.0
        for length in lengths:
            rates[length] = forecast.tokens_per_second(load, length)
            if rates[length] < latest < rates[0]:  # longer rounds will not pay either
                break
            latest = rates[length]
        # Probes are too rare to undo a hasty pause.
        without = rates[0] * (1 - forecast.doubt / load.num_sequences)
        needed = min(GAIN_PER_SEQUENCE * load.num_drafting, MAX_GAIN)
        rates[0] = without * (1 + needed + (0 if were_on else GAIN_TO_RESUME))
        length = max(rates, key=lambda length: rates[length])
        why_not = None if length else forecast.explain_pause(load, lengths)
        return Verdict(length, why_not, 1 - without / rates[length], step, forecast.num_seen)
