"""Shares a step's draft rows among its sequences."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, zip_longest

# The chance that each token of a draft is accepted. They never rise, and add up to its gain.
Survival = Sequence[float]

USUAL_PRICE = 0.2  # of verifying a row, in tokens


def worth(survival: Survival) -> float:
    """For choosing between two drafts. A long and unlikely end is worth nothing."""
    return sum([chance - USUAL_PRICE for chance in survival if chance > USUAL_PRICE])


class ByToken:
    """The rows go to the likeliest tokens of the whole batch."""

    def best_budget(
        self,
        survivals: Sequence[Survival],
        num_sequences: int,
        seconds_with: Callable[[int], float],
        round_seconds: float = 0,
        *,
        may_look_ahead: bool = True,
    ) -> tuple[int, float]:
        """The number of draft rows that gives the most tokens a second, and the tokens to expect.

        Costs rise in steps, so the best may lie beyond a row that does not pay. But a token's
        chance depends on those before it, so to look that far would bias those that were sampled.
        """
        tokens = float(num_sequences)
        best, best_rate = (0, tokens), tokens / (round_seconds + seconds_with(0))
        for num_rows, gain in self._increments(survivals):
            tokens += gain
            if (rate := tokens / (round_seconds + seconds_with(num_rows))) > best_rate:
                best, best_rate = (num_rows, tokens), rate
            elif not may_look_ahead:
                break
        return best

    def share_out(self, survivals: Sequence[Survival], budget: int) -> list[int]:
        """Each draft's length."""
        chances = [chance for own in survivals for chance in own]
        owners = [owner for owner, own in enumerate(survivals) for _ in own]
        lengths = [0] * len(survivals)
        for index in sorted(range(len(chances)), key=chances.__getitem__, reverse=True)[:budget]:
            lengths[owners[index]] += 1
        return lengths

    def _increments(self, survivals: Sequence[Survival]) -> Iterable[tuple[int, float]]:
        """Each possible number of rows, and the tokens that it adds to the one before."""
        chances = (chance for survival in survivals for chance in survival)
        return enumerate(sorted(chances, reverse=True), 1)


class ByWidth(ByToken):
    """Every sequence gets as many rows, used or not, as a CUDA graph needs."""

    def __init__(self, widths: Sequence[int]) -> None:
        """They ascend from 0."""
        self._widths = widths

    def share_out(self, survivals: Sequence[Survival], budget: int) -> list[int]:
        width = max(width for width in self._widths if width * len(survivals) <= budget)
        return [width] * len(survivals)

    def _increments(self, survivals: Sequence[Survival]) -> Iterable[tuple[int, float]]:
        gains = [sum(chances) for chances in zip_longest(*survivals, fillvalue=0.0)]
        pairs = pairwise(self._widths)
        return [(wide * len(survivals), sum(gains[narrow:wide])) for narrow, wide in pairs]
