"""What the verifier's service asks of an engine: the native one, or vLLM."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from paradraft.core.deployment import DrafterChoice
from paradraft.core.generation import Output, Request
from paradraft.speculation.remote.manager import BetweenSteps
from paradraft.speculation.speculator import SpeculationStatus
from paradraft.verifier.grammar import Grammar
from paradraft.verifier.stats import EngineStats


class Status(NamedTuple):
    num_running: int
    kv_cache_usage: float
    stats: EngineStats
    speculation: SpeculationStatus


class Engine(Protocol):
    """Belongs to one thread, except for `validate`, `status` and `switch_drafter`."""

    name: str
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]
    is_bit_exact: bool

    @property
    def num_unfinished(self) -> int: ...

    def status(self) -> Status:
        """Waits for no step. It raises an error if the engine has broken while idle."""

    def switch_drafter(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        """As `DrafterManager.switch`."""

    def validate(self, request: Request) -> None: ...

    def add(self, sequence_id: int, request: Request, grammar: Grammar | None = None) -> None:
        """Queues a request that passed `validate`, under an id that was never used before."""

    def remove(self, sequence_id: int) -> None:
        """Frees all that a sequence holds, whether it finished or was cancelled."""

    def step(self, emit: Callable[[list[Output]], object]) -> None: ...
