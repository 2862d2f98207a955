"""Warns of a drafter that fits the model but hardly ever guesses right."""

import logging
from collections.abc import Sequence

from paradraft.speculation.interface import Draft

log = logging.getLogger(__name__)

ROUNDS_PER_VERDICT = 100
MIN_SHARE_RIGHT = 0.1


class AcceptanceWatch:
    """Judges each round's first token by what the text became, whether or not it was verified."""

    def __init__(self) -> None:
        self._guesses: dict[int, tuple[int, Sequence[int]]] = {}  # a position, and a token or none
        self._num_rounds = 0
        self._num_right = 0
        self._has_warned = False

    def observe(self, sequence_id: int, tokens: Sequence[int], draft: Draft) -> None:
        """`draft` is the guess at what follows `tokens`."""
        position, guess = self._guesses.get(sequence_id, (len(tokens), ()))
        if position < len(tokens):
            self._count(is_right=tokens[position] in guess)
        self._guesses[sequence_id] = (len(tokens), draft.tokens[:1])

    def release(self, sequence_id: int) -> None:
        self._guesses.pop(sequence_id, None)

    def _count(self, *, is_right: bool) -> None:
        self._num_rounds += 1
        self._num_right += is_right
        if self._num_rounds < ROUNDS_PER_VERDICT:
            return
        if self._num_right < MIN_SHARE_RIGHT * self._num_rounds and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The drafter is hardly ever accepted: its first token was right in %d of the last "
                "%d rounds. The text is right, but slow. It may have been made for other weights, "
                "or other text. Adapt it with `paradraft train --init`, or use --drafter lookup.",
                self._num_right,
                self._num_rounds,
            )
        self._num_rounds = self._num_right = 0
