"""Makes the confidences of any drafter, and of lookup, true of what is really accepted."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paradraft.speculation.interface import Draft

TRUST = 2  # a drafter's own word counts for so many outcomes
MEMORY = 0.997  # at each use
STEP_MEMORY = 0.9997  # so that a few probes can overturn old outcomes
ENOUGH_OUTCOMES = 8
NUM_POSITIONS = 4  # later ones are taken as alike
UNSURE, MODESTY_MEMORY = 0.5, 0.98  # a draft's claimed survival; and at each such draft
# Claims are told apart in bands, each one wide in softened log-odds.
_BAND_EDGES = [1.04 / (1 + math.exp(-0.5 - band)) - 0.02 for band in range(-4, 4)]
_NUM_BANDS = len(_BAND_EDGES) + 1
# Where a kind's records begin, by whether the rival's draft has that token.
_NO_RIVAL, _AGREED, _DISPUTED, _NUM_RECORDS = (n * NUM_POSITIONS * _NUM_BANDS for n in range(4))


@dataclass(slots=True)
class _Record:
    """How tokens of one kind have fared."""

    count: float = 0
    excess: float = 0  # of their outcomes over their confidences
    step: int = 0  # of its last use

    def correct(self, claim: float) -> float:
        chance = claim + self.excess / (self.count + TRUST)
        return 0 if chance < 0 else 1 if chance > 1 else chance


class Guess(NamedTuple):
    draft: Draft  # with calibrated confidences
    records: Sequence[_Record]  # of the tokens that will be judged
    claims: Sequence[float]  # their confidences as given

    def judge(self, truth: Sequence[int]) -> None:
        """`truth` is what the text became. Shared noise makes that a verdict, verified or not."""
        draft, records, claims = self
        for token, true, record, claim in zip(draft.tokens, truth, records, claims, strict=False):
            record.count += 1
            record.excess += (token == true) - claim
            if token != true:
                break


class Calibrator:
    def __init__(self) -> None:
        self._records = defaultdict[tuple[str, bool, bool], list[_Record]](
            lambda: [_Record() for _ in range(_NUM_RECORDS)]
        )
        self._step = 0
        self._modesty: dict[str, float] = {}  # by source: claimed over true survival, when unsure

    def next_step(self) -> None:
        self._step += 1

    def as_claimed(self, source: str, survival: float) -> float:
        """What a modest source would say of a draft with that low chance."""
        return survival * self._modesty.get(source, 1)

    def is_discredited(self, draft: Draft, *, is_greedy: bool) -> bool:
        """If first tokens like this one have lately been wrong more often than right."""
        claim = draft.confidences[0]
        record = self._records[draft.source, is_greedy, False][
            _NO_RIVAL + bisect(_BAND_EDGES, claim)
        ]
        count = record.count * STEP_MEMORY ** (self._step - record.step)
        return count >= ENOUGH_OUTCOMES and record.correct(claim) < UNSURE

    def calibrate(
        self, draft: Draft, rival: Sequence[int], *, is_greedy: bool, min_survival: float
    ) -> Guess:
        """`rival` is the other source's draft. A token on which they agree is far likelier."""
        tokens, claims, source, distributions = draft
        of_kind, step = self._records[source, is_greedy, bool(distributions)], self._step
        chances, records, survival, claimed, num_rivalled = [], [], 1.0, 1.0, len(rival)
        for position, claim in enumerate(claims):
            first = _NO_RIVAL
            if position < num_rivalled and tokens[position] == rival[position]:
                first = _AGREED
            elif position < num_rivalled:
                first, num_rivalled = _DISPUTED, 0
            first += _NUM_BANDS * (position if position < NUM_POSITIONS else NUM_POSITIONS - 1)
            record = of_kind[first + bisect(_BAND_EDGES, claim)]
            memory, record.step = MEMORY * STEP_MEMORY ** (step - record.step), step
            record.count *= memory
            record.excess *= memory
            chances.append(chance := record.correct(claim))
            records.append(record)
            survival, claimed = survival * chance, claimed * claim
            if survival < min_survival:
                break
        if claimed < UNSURE and not distributions:  # those never give up
            old, new = self._modesty.get(source, 1), claimed / survival if claimed < survival else 1
            self._modesty[source] = new + MODESTY_MEMORY * (old - new)
        length = len(chances)
        return Guess(
            Draft(tokens[:length], chances, source, distributions[:length]), records, claims
        )
