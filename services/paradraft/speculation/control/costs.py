"""What a step and a draft round take on this machine, learned from those that it has run."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

# Standard deviations, as shares of what they speak of.
NOISE = 0.15  # of one timing
PACE_DOUBT = 0.5  # of all weights together, since a busy neighbour slows everything alike
STEP_DOUBT, ROUND_DOUBT = 0.2, 1.0  # of one weight: a step's are measured at start, a round's not
KINSHIP = 0.97  # two sizes of step share so much of that doubt, and less the further apart they are
FORGETTING = 0.001  # doubt returns at this rate
MAX_SURPRISE = 2.0  # one stall says little about the next step
CAUTION = 1.05  # on draft rows' cost. The sizes that look best are often those that are misjudged
PRICED_ROWS = 1, 3  # of a draft. Most drafts that give up do so there
FRESH_LESSONS, LESSON_INTERVAL = 16, 5  # of each size, so many count, and then one in so many
SATURATING_ROWS = 192, 384
LESSONS_AT_ONCE = 8  # a step evicts the code from the caches, so the first costs what the rest do

_Terms = Mapping[int | str, float]


class Load(NamedTuple):
    """The sequences that decode in a step. For a plan, also those whose prompts are to be read."""

    num_sequences: int
    num_drafting: int  # of those, the ones that may speculate
    mean_context: float  # in tokens
    has_prompts: bool = False  # whose rows leave none free


def round_up(num_sequences: int) -> int:
    """Beyond four, batches within a power of two behave much alike."""
    return num_sequences if num_sequences <= 4 else 1 << (num_sequences - 1).bit_length()


def _correlation(one: int | str, other: int | str) -> float:
    """Without it, noise in the timings of one size would make the next row look free."""
    if one == other or isinstance(one, str) or isinstance(other, str):
        return one == other
    return KINSHIP * math.exp(-(math.log(one / other) ** 2))


class _LearnedSum:
    """Seconds as a weighted sum. A Kalman filter follows the logarithms of the weights."""

    def __init__(self, weights: _Terms, doubt: float) -> None:
        self.weights = dict(weights)
        shared = np.array([[_correlation(one, other) for one in weights] for other in weights])
        self._prior = doubt**2 * shared + PACE_DOUBT**2
        self._covariance = self._prior.copy()
        self._lessons: list[tuple[_Terms, float]] = []
        self._num_met = Counter[int]()

    def is_curious(self, size: int) -> bool:
        """A lesson takes a hundredth of a small model's step."""
        self._num_met[size] += 1
        return self._num_met[size] <= FRESH_LESSONS or self._num_met[size] % LESSON_INTERVAL == 0

    def predict(self, terms: _Terms) -> float:
        return sum([self.weights[name] * amount for name, amount in terms.items()])

    def learn(self, terms: _Terms, seconds: float, *, at_once: bool = False) -> None:
        self._lessons.append((terms, seconds))
        if at_once or len(self._lessons) == LESSONS_AT_ONCE:
            for lesson in self._lessons:
                self._update(*lesson)
            self._lessons.clear()

    def _update(self, terms: _Terms, seconds: float) -> None:
        weights, predicted = self.weights, self.predict(terms)
        error = min(MAX_SURPRISE, max(1 / MAX_SURPRISE, seconds / predicted)) - 1
        shares = np.array([weights[name] * terms.get(name, 0) / predicted for name in weights])
        spread = self._covariance @ shares
        gains = spread / (spread @ shares + NOISE**2)
        self._covariance += FORGETTING * (self._prior - self._covariance) - gains[:, None] * spread
        for name, factor in zip(weights, np.exp(gains * error).tolist(), strict=True):
            weights[name] *= factor


class StepCosts:
    """A curve over the rows of a step, and terms for its sequences and their attention."""

    def __init__(
        self,
        by_rows: Mapping[int, float],
        *,
        per_key: float = 0,
        per_row_and_key: float = 0,
        sequence_share: float = 0.02,
    ) -> None:
        """First figures, in seconds. `by_rows` starts at one row, and is for short contexts."""
        self._knots = sorted(by_rows)
        per_sequence = sequence_share * by_rows[1]  # for committing and streaming its tokens
        others = {"sequence": per_sequence, "key": per_key, "row and key": per_row_and_key}
        self._sum = _LearnedSum(
            dict[int | str, float]([*by_rows.items(), *others.items()]), STEP_DOUBT
        )

    def predict(self, load: Load, num_draft_rows: int = 0) -> float:
        return self._curve(load)(num_draft_rows)

    def row_share(self, context: float) -> float:
        """What a further draft row adds to a lone sequence's step, in plain steps."""
        curve, (few, many) = self._curve(Load(1, 1, context)), PRICED_ROWS
        return (curve(many) - curve(few)) / (many - few) / curve(0)

    def cautious_curve(self, load: Load) -> Callable[[int], float]:
        """From a number of draft rows to the seconds of a step, for choosing."""
        curve = self._curve(load)
        plain = curve(0)
        return lambda rows: plain + CAUTION * (curve(rows) - plain)

    def learn(self, load: Load, num_draft_rows: int, seconds: float) -> None:
        if self._sum.is_curious(load.num_sequences + num_draft_rows):
            self._sum.learn(self._terms(load, num_draft_rows), seconds)

    def _curve(self, load: Load) -> Callable[[int], float]:
        """The sum of `_terms`, since a step asks for hundreds of sizes."""
        (num_sequences, _, context, _), weights, knots = load, self._sum.weights, self._knots
        fixed = num_sequences * (weights["sequence"] + context * weights["key"])
        per_row = context * weights["row and key"]

        def seconds(num_draft_rows: int) -> float:
            rows = num_sequences + num_draft_rows
            low = knots[(above := bisect_right(knots, rows)) - 1]
            if above == len(knots):
                return fixed + rows * (per_row + weights[low] / low)
            slope = (weights[knots[above]] - weights[low]) / (knots[above] - low)
            return fixed + rows * per_row + weights[low] + slope * (rows - low)

        if not load.has_prompts:
            return seconds
        plain, (few, many) = seconds(0), SATURATING_ROWS
        price = max(0, seconds(many) - seconds(few)) / (many - few)
        return lambda num_draft_rows: plain + price * num_draft_rows

    def _terms(self, load: Load, num_draft_rows: int) -> _Terms:
        num_rows = load.num_sequences + num_draft_rows
        terms: dict[int | str, float] = {
            "sequence": load.num_sequences,
            "key": load.num_sequences * load.mean_context,
            "row and key": num_rows * load.mean_context,
        }
        above = bisect_right(self._knots, num_rows)
        low = self._knots[above - 1]
        if above == len(self._knots):
            terms[low] = num_rows / low
        else:
            high = self._knots[above]
            terms[high] = (num_rows - low) / (high - low)
            terms[low] = 1 - terms[high]
        return terms


class RoundCosts:
    """It starts out hopeful, because only rounds that are tried can correct it."""

    def __init__(self, step_seconds: float) -> None:
        shares = {"round": 0.1, "sequence": 0.005, "pass": 0.04, "row": 0.005}
        weights: _Terms = {name: share * step_seconds for name, share in shares.items()}
        self._sum = _LearnedSum(weights, ROUND_DOUBT)

    def predict(self, num_sequences: int, length: int) -> float:
        return self._sum.predict(self._terms(num_sequences, length)) if length else 0

    def learn(self, num_sequences: int, length: int, seconds: float, *, at_once: bool) -> None:
        if at_once or self._sum.is_curious(num_sequences * length):
            self._sum.learn(self._terms(num_sequences, length), seconds, at_once=at_once)

    def _terms(self, num_sequences: int, length: int) -> _Terms:
        rows = num_sequences * length
        return {"round": 1, "sequence": num_sequences, "pass": length, "row": rows}
