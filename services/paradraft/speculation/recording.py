"""What an engine gives the second subscriber to its hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from paradraft.core.generation import Recording
from paradraft.speculation.states import StateRows


class Ended(NamedTuple):
    """A sequence that has finished or was cancelled."""

    sequence_id: int
    tokens: Sequence[int]  # committed; all but the last were run
    num_prompt_tokens: int
    recording: Recording
    layers: tuple[int, ...]
    read_states: Callable[[int, int], StateRows]  # of a range of positions, or of its known end
    party: str = ""  # for whom its answer may be a draft

    @property
    def answer(self) -> Sequence[int]:
        return self.tokens[self.num_prompt_tokens :]


class Recorder(Protocol):
    def layers_beside(self, drafter_layers: tuple[int, ...]) -> tuple[int, ...]:
        """Those that it wants, while the drafter reads these."""

    def record(self, ended: Ended) -> None:
        """The states can be read only during the call."""


@dataclass
class RecorderStats:
    requests: int = 0
    tokens: int = 0  # generated in those
    dropped: dict[str, int] = field(
        default_factory=lambda: {"behind": 0, "disk": 0, "no_states": 0}
    )
    stored_requests: int = 0  # by all replicas
    stored_bytes: int = 0
