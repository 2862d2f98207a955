"""What goes into a verifier and what comes out, whichever engine it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paradraft.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int  # `generated` counts towards it
    generated: Sequence[int] = ()  # by an earlier verifier, whose stream this request resumes
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: str = ""  # only requests with the same salt share cached prefixes


class Output(NamedTuple):
    """The tokens that one step committed to one sequence."""

    sequence_id: int
    tokens: Sequence[int]
    finish_reason: FinishReason | None
