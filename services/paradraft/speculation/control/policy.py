"""What an engine asks about draft lengths, and what it reports back."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from paradraft.core.generation import OffReason
from paradraft.speculation.control.budget import Survival
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.forecast import Offer


class Plan(NamedTuple):
    """What to draft for the next step. A length of 0 is no such draft."""

    lookup_length: int = 0
    round_length: int = 0
    is_probe: bool = False  # the round is for one sequence only
    min_survival: float = 0  # a draft may end at its first token below this
    sure_lookup: float = math.inf  # a sequence whose lookup is so confident needs no round
    give_up_below: float = 0  # the survival at which a drafter's further passes do not pay
    reading_per_token: float = math.inf  # seconds of catching up that a token to come is worth
    turn_seconds: float = math.inf  # of catching up, for which the streams can wait at a time
    is_prepaid: bool = False  # the probe is one of those that repay a sequence's catching up


class Drafting(NamedTuple):
    """How a plan went."""

    seconds: float = 0  # in all
    round_seconds: float = 0  # of those, without any catching up
    offers: Sequence[Offer] = ()  # of each sequence in the round
    reading_seconds: float = 0  # of the first, the drafter's catching up
    pass_seconds: float = 0  # of the round's, the drafter's own


class Tally(NamedTuple):
    """One source's draft tokens in a step."""

    num_verified: int = 0
    num_accepted: int = 0


class Step(NamedTuple):
    load: Load
    model: Tally
    lookup: Tally
    seconds: float | None  # None when prompts shared it


class LengthPolicy(Protocol):
    """Called in this order for each step. One that nobody drafts for is only observed."""

    @property
    def speed_up(self) -> float | None:
        """Lately, over plain decoding at the same load, with drafting paid for."""

    @property
    def pause_reason(self) -> OffReason | None: ...

    @property
    def wants_states(self) -> bool:
        """If a round or a probe may soon need those of the next step."""

    def try_skip_step(self, num_sequences: int) -> bool:
        """For a step without drafts or prompts. True if that counts it, and no plan is due."""

    def plan(self, load: Load, block_size: int) -> Plan:
        """`block_size` is 0 without a drafter to call."""

    def choose_lengths(self, survivals: Sequence[Survival], *, may_look_ahead: bool) -> list[int]:
        """How much of each draft to verify."""

    def observe_drafting(self, drafting: Drafting) -> None: ...

    def observe_step(self, step: Step) -> None: ...


class FixedLength:
    speed_up = pause_reason = None
    wants_states = True

    def __init__(self, length: int) -> None:
        self._length = length

    def try_skip_step(self, num_sequences: int) -> bool:
        return False

    def plan(self, load: Load, block_size: int) -> Plan:
        return Plan(self._length, self._length if block_size else 0)

    def choose_lengths(self, survivals: Sequence[Survival], *, may_look_ahead: bool) -> list[int]:
        return list(map(len, survivals))

    def observe_drafting(self, drafting: Drafting) -> None:
        pass

    def observe_step(self, step: Step) -> None:
        pass
