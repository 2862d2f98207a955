"""Warns of a drafter that fits the model but hardly ever guesses right."""

import logging

log = logging.getLogger(__name__)

ROUNDS_PER_VERDICT = 100
ROUNDS_WHILE_PAUSED = 15  # since only probes then add to them
MIN_SHARE_RIGHT = 0.1


class AcceptanceWatch:
    def __init__(self) -> None:
        self.guesses = self.right_guesses = 0  # in all
        self._num_rounds = 0
        self._num_right = 0
        self._has_warned = False

    def count(self, *, is_right: bool, is_paused: bool, is_fair: bool) -> None:
        """Of a round's first token, whether or not it was verified."""
        self.guesses += 1
        self.right_guesses += is_right
        if not is_fair:
            return
        self._num_rounds += 1
        self._num_right += is_right
        if self._num_rounds < (ROUNDS_WHILE_PAUSED if is_paused else ROUNDS_PER_VERDICT):
            return
        if self._num_right < MIN_SHARE_RIGHT * self._num_rounds and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The drafter is hardly ever accepted: its first token was right in %d of the last "
                "%d rounds. The text is unharmed. It may have been made for other weights, "
                "or other text. Adapt it with --learn or `paradraft train --init`, "
                "or use --drafter lookup.",
                self._num_right,
                self._num_rounds,
            )
        self._num_rounds = self._num_right = 0
