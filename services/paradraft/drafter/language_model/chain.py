"""One sequence's draft, as it grows pass by pass."""

import math
from collections.abc import Sequence

from paradraft.core.sampling import Draw
from paradraft.drafter.language_model.readings import Reading
from paradraft.drafter.sampler import sampling_of
from paradraft.inference.block_pool import BlockPool
from paradraft.kernels.backend import Span
from paradraft.speculation.interface import Distribution, Draft, DraftRequest


class Chain:
    def __init__(self, request: DraftRequest, reading: Reading) -> None:
        self.request, self.reading = request, reading
        self._sampling = sampling_of(request)
        self._tokens: list[int] = []
        self._confidences: list[float] = []
        self._distributions: list[Distribution] = []

    @property
    def draft(self) -> Draft:
        return Draft(self._tokens, self._confidences, "model", self._distributions)

    @property
    def goes_on(self) -> bool:
        has_hope = math.prod(self._confidences) >= self.request.give_up_below
        return has_hope and len(self._tokens) < self.request.num_tokens

    def look_up(self, min_survival: float) -> Sequence[int]:
        """Lookup drafts for the drafter in turn, so that a pass may bring several tokens."""
        room, text = self.request.num_tokens - len(self._tokens) - 1, self.reading.tokens
        found = self.reading.index.draft(text + self._tokens, room, len(self._tokens))
        return found.tokens[: sum(chance > min_survival for chance in found.survival)]

    def next_rows(
        self, guess: Sequence[int], pool: BlockPool
    ) -> tuple[list[int], Span, list[Draw]]:
        """A token is drawn after the newest one, and after each of the guess."""
        reading, num_drafted = self.reading, len(self._tokens)
        known = self._tokens[-1:] or reading.tokens[reading.num_computed :]
        start = len(reading.tokens) + num_drafted - len(known)
        span = pool.begin_pass(reading, start, len(known) + len(guess), len(known) - 1)
        first = reading.anchor + 1 + num_drafted
        draws = [self._sampling.draw_at(first + offset) for offset in range(1 + len(guess))]
        return [*known, *guess], span, draws

    def add(self, token: int, confidence: float, distribution: Distribution | None) -> None:
        self.reading.ahead = self._tokens.copy()
        self._tokens.append(token)
        self._confidences.append(confidence)
        if distribution:
            self._distributions.append(distribution)
