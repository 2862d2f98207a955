"""Shares a step's draft rows among its sequences."""

from collections.abc import Callable, Sequence

# The chance that each token of a draft is accepted. They never rise, and add up to its gain.
Survival = Sequence[float]

USUAL_PRICE = 0.2  # of verifying a row, in tokens


def worth(survival: Survival) -> float:
    """For choosing between two drafts. A long and unlikely end is worth nothing."""
    return sum(chance - USUAL_PRICE for chance in survival if chance > USUAL_PRICE)


def best_budget(
    survivals: Sequence[Survival],
    num_sequences: int,
    seconds_with: Callable[[int], float],
    *,
    may_look_ahead: bool = True,
) -> tuple[int, float]:
    """The number of draft rows that gives the most tokens a second, and the tokens to expect.

    Costs rise in steps, so the best may lie beyond a row that does not pay. But a token's chance
    depends on the tokens before it, so to look that far would bias those that were sampled.
    """
    tokens = float(num_sequences)
    best, best_rate = (0, tokens), tokens / seconds_with(0)
    chances = sorted((chance for survival in survivals for chance in survival), reverse=True)
    for num_rows, chance in enumerate(chances, 1):
        tokens += chance
        if (rate := tokens / seconds_with(num_rows)) > best_rate:
            best, best_rate = (num_rows, tokens), rate
        elif not may_look_ahead:
            break
    return best


def share_out(survivals: Sequence[Survival], budget: int) -> list[int]:
    """Each draft's length, when the rows go to the likeliest tokens of them all."""
    ranked = sorted((-chance, owner) for owner, own in enumerate(survivals) for chance in own)
    lengths = [0] * len(survivals)
    for _, owner in ranked[:budget]:
        lengths[owner] += 1
    return lengths
