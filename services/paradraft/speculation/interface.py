"""What a verifier asks of those who draft: a source in its own process, or a neural drafter."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import ClassVar, NamedTuple, Protocol

from paradraft.core.errors import UserError
from paradraft.core.generation import Outline
from paradraft.core.sampling import Sampling
from paradraft.speculation.recording import Ended
from paradraft.speculation.states import StateRows

TAP_DEPTHS = (0, 1, 2 / 3, 1 / 3)  # between the first tap and the last, the most useful first


class Distribution(NamedTuple):
    """What a draft token was drawn from. Other tokens had no chance."""

    tokens: list[int]
    probabilities: list[float]


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()  # each token's chance, given that those before it hold
    source: str = "model"  # its name
    distributions: Sequence[Distribution] = ()  # of each token, for rejection sampling

    @property
    def survival(self) -> list[float]:
        return list(accumulate(self.confidences, mul))

    def cut(self, length: int) -> "Draft":
        tokens, confidences, source, distributions = self
        if len(tokens) <= length:
            return self
        return Draft(tokens[:length], confidences[:length], source, distributions[:length])


NO_DRAFT = Draft()


class Constraint(Protocol):
    """Speaks of the tokens after the committed ones."""

    def forced_tokens(self) -> list[int]: ...

    def count_allowed(self, tokens: Sequence[int]) -> int: ...


class Brief(NamedTuple):
    """What a request tells those who draft for it."""

    num_prompt_tokens: int = 0
    max_tokens: int = sys.maxsize
    prediction: Sequence[int] = ()
    party: str = ""  # whose past answers may be used
    cache_salt: str = ""
    call_outlines: Sequence[Outline] = ()


class DraftInput(NamedTuple):
    """A sequence that wants a draft."""

    sequence_id: int
    tokens: Sequence[int]  # committed; all but the last have hidden states
    sampling: Sampling
    is_seeded: bool
    room: int  # for draft tokens, before the sequence's limit
    read_states: Callable[[int, int], StateRows]  # of a range of positions, or of its known end
    grammar: Constraint | None = None
    is_foreseeable: bool = True  # not where rules or noise that the drafter lacks choose the text
    brief: Brief = Brief()


class DraftSource(Protocol):
    """Drafts without a hop. Whatever it proposes, it cannot change the text."""

    name: ClassVar[str]  # its drafts' `source`, by which they are calibrated and counted
    is_lookup: ClassVar[bool] = True  # so --no-lookup turns it off

    def propose(self, sequences: Sequence[DraftInput], length: int) -> list[Draft]:
        """One each, within `length` and the sequence's room. Rough confidences will do."""

    def remember(self, ended: Ended) -> None:
        """Before `release`, also of a sequence that it never drafted for."""
        return

    def release(self, sequence_id: int) -> None: ...


@dataclass(frozen=True)
class DrafterSpec:
    epoch: int  # changes whenever the drafter has forgotten every sequence
    tap_layers: tuple[int, ...]  # it reads the residual stream after so many layers; ascending
    block_size: int  # the drafts a round that it was trained for
    max_context: int  # older states are of no use to it
    extra_seconds: float = 0  # that its rounds may need, beyond the usual deadline


class Context(NamedTuple):
    """Committed positions of a sequence that are new to the drafter. It may have missed some."""

    sequence_id: int
    start: int
    states: StateRows  # from position `start` on
    next_tokens: Sequence[int]  # the token that followed each row
    first_token: int = 0  # these two are for a drafter that taps no layer, when `start` is 0
    cache_salt: str = ""

    @property
    def anchor(self) -> int:
        """The position of the last of `next_tokens`."""
        return self.start + len(self.next_tokens)


class DraftRequest(NamedTuple):
    """Asks for the tokens after the context's anchor."""

    context: Context
    num_tokens: int
    sampling: Sampling
    wants_distributions: bool = False
    give_up_below: float = 0  # the draft may end once the product of its confidences is less
    reading_allowance: float = math.inf  # seconds that catching up on its tokens is worth
    turn_seconds: float = math.inf  # that it may take in this round


class Drafter(Protocol):
    """No call raises because the drafter is late or dead, and none blocks past its deadline."""

    @property
    def spec(self) -> DrafterSpec | None:
        """None while the drafter cannot be called."""

    @property
    def is_available(self) -> bool:
        """For other threads, which must not read `spec`."""

    @property
    def num_misses(self) -> int:
        """Times that it was late or gone."""

    @property
    def pass_seconds(self) -> float:
        """What its latest draft took, without the hop."""

    @property
    def reading_seconds(self) -> float:
        """What catching up on tokens took before that."""

    @property
    def reads_beside(self) -> bool:
        """If states reach it directly, so that it can take in a prompt's during a step."""

    def extend(self, contexts: Sequence[Context]) -> None:
        """Hands over states that are too many for a round, such as a prompt's. It need not wait."""

    def await_backlog(self) -> None:
        """Before the call after `extend`. If that is late, `spec` is None until it is done."""

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        """One draft a request, possibly empty. Nothing in it can be trusted."""

    def release(self, sequence_id: int) -> None: ...


def usual_taps(num_layers: int, count: int = 3) -> tuple[int, ...]:
    """For a new drafter. Engines disagree on the state after the last layer, so not that."""
    last = num_layers - 1
    first = min(2, last // 2)
    return tuple(sorted({round(first + depth * (last - first)) for depth in TAP_DEPTHS[:count]}))


def check_taps(taps: Sequence[int], layers: Collection[int]) -> None:
    if [*taps] != sorted({*taps}) or not {*taps} <= {*layers}:
        raise UserError(f"The drafter taps layers {[*taps]}, but only {[*layers]} can be.")
