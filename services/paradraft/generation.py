"""What goes into a verifier and what comes out, whichever engine it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paradraft.errors import UserError
from paradraft.sampling import Sampling

MAX_DRAFT_TOKENS = 16  # that one step verifies for a sequence
MAX_TOP_LOGPROBS = 20

FinishReason = Literal["stop", "length"]
OffReason = Literal[  # why no draft rounds run
    "load", "low_acceptance", "lookup_suffices", "slow_drafter", "drafter_unavailable", "no_drafter"
]


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int  # `generated` counts towards it
    generated: Sequence[int] = ()  # by an earlier verifier, whose stream this request resumes
    sampling: Sampling = field(default_factory=Sampling)
    is_seeded: bool = True  # otherwise its seed is arbitrary, and any fair draw will do
    num_logprobs: int | None = None  # alternatives at each position. None asks for no logprobs
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: str = ""  # only requests with the same salt share cached prefixes

    def check(self, vocab_size: int, max_model_len: int) -> None:
        if not self.prompt:
            raise UserError("The prompt is empty.")
        if len(self.generated) >= self.max_tokens:
            raise UserError("max_tokens leaves no token to generate.")
        if len(self.prompt) + self.max_tokens > max_model_len:
            raise UserError(
                f"{len(self.prompt)} prompt tokens and max_tokens {self.max_tokens} exceed "
                f"the maximum context length of {max_model_len} tokens."
            )
        if not 0 <= (self.num_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise UserError(f"At most {MAX_TOP_LOGPROBS} top logprobs are given.")
        for token in (*self.prompt, *self.generated):
            if not 0 <= token < vocab_size:
                raise UserError(f"Token id {token} is outside the vocabulary of {vocab_size}.")


class Logprobs(NamedTuple):
    """Of one position."""

    chosen: float
    top: Sequence[tuple[int, float]]  # token ids and their logprobs, the likeliest first


class Output(NamedTuple):
    """The tokens that one step committed to one sequence."""

    sequence_id: int
    tokens: Sequence[int]
    finish_reason: FinishReason | None
    logprobs: Sequence[Logprobs] = ()  # of each token, if the request asks
