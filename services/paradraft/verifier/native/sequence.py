"""One request's progress through the engine."""

from dataclasses import dataclass, field

from paradraft.generation import FinishReason, Request
from paradraft.speculation.interface import NO_DRAFT, Draft


@dataclass(eq=False)
class SequenceState:
    id: int
    request: Request
    stop_tokens: frozenset[int]
    tokens: list[int]  # committed, the prompt's included
    num_computed: int = 0  # leading tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    draft: Draft = NO_DRAFT
    finish_reason: FinishReason | None = None

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_remaining(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif self.num_remaining == 0:
            self.finish_reason = "length"
