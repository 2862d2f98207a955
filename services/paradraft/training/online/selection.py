"""Which records teach, which are held out, and when there are enough of them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from paradraft.learning.store import Entry, Store

HOLD_OUT_ONE_IN = 8
MIN_HELD_OUT, MAX_HELD_OUT = 6, 48
MAX_REPEATS = 4  # of one prompt, in training
# A candidate is due after so many new tokens, and more once there are many to make little odds to.
MIN_NEW_TOKENS, ENOUGH_NEW_TOKENS, NEW_SHARE = 4000, 60_000, 0.3


class Selection(NamedTuple):
    """The newest first, in each."""

    taught: list[Entry]
    held_out: list[Entry]
    general: list[Entry]

    @property
    def newest(self) -> int:
        return max((entry.time for entry in [*self.taught, *self.held_out]), default=0)

    def is_due(self, tried_until: int) -> bool:
        wanted = min(ENOUGH_NEW_TOKENS, max(MIN_NEW_TOKENS, NEW_SHARE * count_tokens(self.taught)))
        num_new = count_tokens([entry for entry in self.taught if entry.time > tried_until])
        return num_new >= wanted and len(self.held_out) >= MIN_HELD_OUT


def select(store: Store, layers: Sequence[int] | None = None) -> Selection:
    """Of the records with those layers, or else with the newest record's.

    The prompt decides what is held out, so that neither a repeat nor a later run can leak it.
    """
    traffic, general = store.entries("traffic")[::-1], store.entries("general")
    needed = {*(layers or (traffic[0].layers if traffic else ()))}
    traffic = [entry for entry in traffic if needed <= {*entry.layers}]
    general = [entry for entry in general if needed <= {*entry.layers}]
    return Selection(
        _first_few([e for e in traffic if e.prompt_key % HOLD_OUT_ONE_IN], MAX_REPEATS),
        _first_few([e for e in traffic if not e.prompt_key % HOLD_OUT_ONE_IN], 1)[:MAX_HELD_OUT],
        _first_few(sorted(general, key=lambda entry: -entry.num_generated), 1),
    )


def count_tokens(entries: Sequence[Entry]) -> int:
    return sum(entry.num_generated for entry in entries)


def _first_few(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Of each prompt."""
    seen, chosen = Counter[int](), []
    for entry in entries:
        seen[entry.prompt_key] += 1
        if seen[entry.prompt_key] <= count:
            chosen.append(entry)
    return chosen
