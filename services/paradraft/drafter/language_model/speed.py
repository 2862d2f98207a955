"""What the drafter's passes take, and how much work one round may therefore do."""

import math

from paradraft.kernels.backend import BLOCK_SIZE

PASSES_IN_A_TURN, MIN_TURN_SECONDS = 16, 0.25  # of reading, and again of drafting
TURNS_IN_A_DEADLINE = 4
MIN_ROWS = 8
MIN_PRICE = 0.2
MEMORY = 0.8


class Speed:
    def __init__(self, pass_seconds: float, row_seconds: float) -> None:
        self._pass_seconds, self._row_seconds = pass_seconds, row_seconds
        self.turn_seconds = max(MIN_TURN_SECONDS, PASSES_IN_A_TURN * pass_seconds)

    def rows_in_a_turn(self, at_most_seconds: float = math.inf) -> int:
        return max(MIN_ROWS, int(self.rows_within(min(self.turn_seconds, at_most_seconds))))

    @property
    def row_price(self) -> float:
        """In passes."""
        return max(MIN_PRICE, self._row_seconds / self._pass_seconds)

    def rows_within(self, seconds: float) -> float:
        return seconds / self._row_seconds

    def observe(self, num_rows: int, seconds: float) -> None:
        if num_rows == 1:
            self._pass_seconds = _follow(self._pass_seconds, seconds)
        elif num_rows >= min(BLOCK_SIZE, self.rows_in_a_turn()):
            self._row_seconds = _follow(self._row_seconds, seconds / num_rows)
        else:  # too few to repay the pass, so they can only show that rows are cheap
            self._row_seconds = min(self._row_seconds, max(1e-9, seconds / num_rows))


def _follow(old: float, new: float) -> float:
    """A timing can only be too long, so a shorter one counts at once."""
    return max(1e-9, min(new, MEMORY * old + (1 - MEMORY) * min(new, 2 * old)))
