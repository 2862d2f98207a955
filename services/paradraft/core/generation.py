"""What goes into a verifier and what comes out, whichever engine it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling

MAX_DRAFT_TOKENS = 16  # of a drafter's round, or of a fixed length
LONGEST_DRAFT = 32  # of a source that needs no round. It must fit one KV block
DEFAULT_DRAFT_TIMEOUT_MS = 200
PATIENT_TIMEOUT_MS = 60_000  # for the drafter of an offline run, where no client waits
MAX_TOP_LOGPROBS = 20
MAX_OPEN_SEQUENCES = 1024  # running or queued
LARGEST_USUAL_BATCH = 256  # vLLM's, unless --max-num-seqs says otherwise
# In a row, in a schema. Each takes four items of the parser, which has 2,000 on vLLM.
MAX_OPTIONAL_PROPERTIES = {"native": 2000, "vllm": 450}
MAX_OUTLINE_TOKENS = 2**15  # of all of a request's calls
MAX_BIAS = 100
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 0.01, 100

Transport = Literal["auto", "grpc", "ipc", "nccl"]
Outline = Sequence[Sequence[int]]  # a tool call's markup: its opening, and what follows values
FinishReason = Literal["stop", "length"]
# Where a learning verifier keeps a request. "general" is the trainer's own, and counts as no load.
Recording = Literal["traffic", "none", "general"]
OffReason = Literal[  # why no draft rounds run
    "load", "low_acceptance", "lookup_suffices", "slow_drafter", "drafter_unavailable", "no_drafter"
]


@dataclass(frozen=True, kw_only=True)
class LogitRules:
    """What changes the logits before a draw, in the order of application."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # for the prompt's tokens too
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0  # no stop token is drawn before so many others
    grammar: str = ""  # as llguidance defines one
    grammar_prefix: str = ""  # the start of its text, with which the prompt ends

    def __post_init__(self) -> None:
        offsets = (*self.logit_bias.values(), self.frequency_penalty, self.presence_penalty)
        if not (
            all(abs(offset) <= MAX_BIAS for offset in offsets)
            and MIN_REPETITION_PENALTY <= self.repetition_penalty <= MAX_REPETITION_PENALTY
        ):
            raise UserError("A bias or a penalty is out of range.")

    @property
    def overrule_the_model(self) -> bool:
        return bool(self.grammar or self.logit_bias)


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int  # `generated` counts towards it. 0 only runs the prompt
    generated: Sequence[int] = ()  # by an earlier verifier, whose stream this request resumes
    sampling: Sampling = field(default_factory=Sampling)
    rules: LogitRules = field(default_factory=LogitRules)
    is_seeded: bool = True  # otherwise its seed is arbitrary, and any fair draw will do
    num_logprobs: int | None = None  # alternatives at each position. None asks for no logprobs
    num_prompt_logprobs: int | None = None  # the same, from the prompt's second token on
    stop_tokens: Sequence[int] = ()  # besides the model's
    ignore_eos: bool = False
    speculation: bool = True
    recording: Recording = "traffic"
    counts_drafts: bool = False  # otherwise its outputs need not
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    party: str = ""  # whose past answers may be its drafts. Empty for nobody's
    prediction: Sequence[int] = ()  # what much of the answer is expected to be
    call_outlines: Sequence[Outline] = ()  # of the tools that it may call
    priority: int = 0  # the lower goes first
    choice_group: str = ""  # a secret of one prompt's choices, by which they share their work

    def check(self, vocab_size: int, max_model_len: int) -> None:
        if not self.prompt:
            raise UserError("The prompt is empty.")
        if self.generated and len(self.generated) >= self.max_tokens:
            raise UserError("max_tokens leaves no token to generate.")
        if len(self.prompt) + self.max_tokens > max_model_len:
            raise UserError(
                f"{len(self.prompt)} prompt tokens and max_tokens {self.max_tokens} exceed "
                f"the maximum context length of {max_model_len} tokens."
            )
        if self.rules.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens is above max_tokens, which is {self.max_tokens}.")
        if self.rules.grammar and (self.rules.min_tokens or self.ignore_eos):
            raise UserError("Structured output ends by itself: drop min_tokens and ignore_eos.")
        for count in (self.num_logprobs, self.num_prompt_logprobs):
            if not 0 <= (count or 0) <= MAX_TOP_LOGPROBS:
                raise UserError(f"At most {MAX_TOP_LOGPROBS} top logprobs are given.")
        check_tokens([*self.prompt, *self.generated], vocab_size, "the prompt")
        if len(self.prediction) > max_model_len:
            raise UserError(
                f"The prediction is longer than the context of {max_model_len} tokens.",
                param="prediction",
            )
        check_tokens(self.prediction, vocab_size, "the prediction")
        outlined = [token for one in self.call_outlines for phrase in one for token in phrase]
        if len(outlined) > MAX_OUTLINE_TOKENS:
            raise UserError(f"The outlines of calls exceed {MAX_OUTLINE_TOKENS} tokens.")
        check_tokens(outlined, vocab_size, "the outlines of calls")
        check_tokens(self.stop_tokens, vocab_size, "stop_token_ids")
        check_tokens([*self.rules.logit_bias], vocab_size, "logit_bias")


def check_tokens(tokens: Sequence[int], vocab_size: int, place: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise UserError(
                f"Token id {token} in {place} is outside the vocabulary of {vocab_size}."
            )


class Logprobs(NamedTuple):
    """Of one position."""

    chosen: float
    top: Sequence[tuple[int, float]]  # token ids and their logprobs, the likeliest first
    rank: int = 1  # of the chosen token


class Output(NamedTuple):
    """What one step did for one sequence."""

    sequence_id: int
    tokens: Sequence[int]  # committed
    finish_reason: FinishReason | None
    logprobs: Sequence[Logprobs] = ()  # of each token, if the request asks
    prompt_logprobs: Sequence[Logprobs] = ()  # the next ones. All come by the first token
    num_cached_tokens: int = 0  # of the prompt
    num_draft_tokens: int = 0  # verified
    error: UserError | None = None  # why the request cannot go on

    @property
    def has_news(self) -> bool:
        return bool(self.tokens or self.finish_reason or self.prompt_logprobs or self.error)
