"""Makes the confidences of any drafter, and of lookup, true of what is really accepted."""

import math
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


@dataclass(slots=True)
class _Record:
    """How tokens of one kind have fared."""

    count: float = 0
    excess: float = 0  # of their outcomes over their confidences
    step: int = 0  # of its last use

    def correct(self, claim: float) -> float:
        return min(1, max(0, claim + self.excess / (self.count + TRUST)))


class Guess(NamedTuple):
    draft: Draft  # with calibrated confidences
    claims: Sequence[tuple[_Record, float]]  # each token's kind, and its confidence as given

    def judge(self, truth: Sequence[int]) -> None:
        """`truth` is what the text became. Shared noise makes that a verdict, verified or not."""
        for token, true, (record, claim) in zip(
            self.draft.tokens, truth, self.claims, strict=False
        ):
            record.count += 1
            record.excess += (token == true) - claim
            if token != true:
                break


class Calibrator:
    def __init__(self) -> None:
        self._records: defaultdict[tuple[object, ...], _Record] = defaultdict(_Record)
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
        record = self._records[(draft.source, is_greedy, False), 0, None, _band(claim)]
        count = record.count * STEP_MEMORY ** (self._step - record.step)
        return count >= ENOUGH_OUTCOMES and record.correct(claim) < UNSURE

    def calibrate(
        self, draft: Draft, rival: Sequence[int], *, is_greedy: bool, min_survival: float
    ) -> Guess:
        """`rival` is the other source's draft. A token on which they agree is far likelier."""
        kind = (draft.source, is_greedy, bool(draft.distributions))
        chances, claims, survival = [], [], 1.0
        for position, (token, claim) in enumerate(
            zip(draft.tokens, draft.confidences, strict=True)
        ):
            agrees = token == rival[position] if position < len(rival) else None
            rival = rival if agrees else ()
            record = self._records[kind, min(position, NUM_POSITIONS - 1), agrees, _band(claim)]
            memory, record.step = MEMORY * STEP_MEMORY ** (self._step - record.step), self._step
            record.count *= memory
            record.excess *= memory
            chances.append(record.correct(claim))
            claims.append((record, claim))
            survival *= chances[-1]
            if survival < min_survival:
                break
        claimed = math.prod(draft.confidences[: len(chances)])
        if claimed < UNSURE and not draft.distributions:  # those never give up
            old, new = (
                self._modesty.get(draft.source, 1),
                claimed / survival if claimed < survival else 1,
            )
            self._modesty[draft.source] = new + MODESTY_MEMORY * (old - new)
        return Guess(draft.cut(len(chances))._replace(confidences=chances), claims)


def _band(chance: float) -> int:
    return round(math.log((chance + 0.02) / (1.02 - chance)))
