"""What `LLM` returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from paradraft.core.generation import Logprobs
from paradraft.text.completion import ChoiceDelta, join_deltas
from paradraft.text.job import TextPrompts
from paradraft.text.planning import JobPlan
from paradraft.text.tokenizer import Tokenizer
from paradraft.text.usage import SpeculationMetrics, Usage


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str  # in a stream, only of the piece that opens the call
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One answer or, in a stream, what one step has added to it."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls", at the end
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[dict[int, Logprob]] | None  # for each token, itself and its alternatives
    speculation: SpeculationMetrics

    @property
    def cumulative_logprob(self) -> float | None:
        pairs = zip(self.token_ids, self.logprobs or (), strict=False)
        return None if self.logprobs is None else sum(row[token].logprob for token, row in pairs)


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None  # None if it was given as tokens, or as a chat
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]  # `n` of them
    num_cached_tokens: int
    speculation: SpeculationMetrics  # of them all


def describe_choice(
    plan: JobPlan, deltas: Sequence[ChoiceDelta], tokenizer: Tokenizer
) -> CompletionOutput:
    whole = join_deltas(deltas)
    logprobs = [_by_token(token, scores, tokenizer) for token, scores, _ in whole.scored]
    return CompletionOutput(
        index=whole.choice,
        text=whole.delta.content,
        token_ids=list(whole.tokens),
        finish_reason=whole.finish_reason,
        reasoning=whole.delta.reasoning,
        tool_calls=[
            ToolCall(n, call.name, call.arguments) for n, call in whole.delta.calls.items()
        ],
        logprobs=None if plan.job.params.logprobs is None else logprobs,
        speculation=Usage(deltas).speculation,
    )


def describe_request(
    plan: JobPlan, deltas: Sequence[ChoiceDelta], tokenizer: Tokenizer
) -> RequestOutput:
    (prompt,), params = plan.prompts, plan.job.params
    text = plan.job.prompt.texts[0] if isinstance(plan.job.prompt, TextPrompts) else None
    pairs = zip(prompt.request.prompt[1:], prompt.logprobs, strict=False)
    logprobs = [None, *(_by_token(token, scores, tokenizer) for token, scores in pairs)]
    by_choice = ([one for one in deltas if one.choice == index] for index in range(params.n))
    return RequestOutput(
        prompt=text if isinstance(text, str) else None,
        prompt_token_ids=list(prompt.request.prompt),
        prompt_logprobs=None if params.prompt_logprobs is None else logprobs,
        outputs=[describe_choice(plan, own, tokenizer) for own in by_choice],
        num_cached_tokens=prompt.num_cached_tokens,
        speculation=Usage(deltas).speculation,
    )


def _by_token(token: int, scores: Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    ranked = [(scores.rank, (token, scores.chosen)), *enumerate(scores.top, 1)]
    return {one: Logprob(value, rank, tokenizer.token_text(one)) for rank, (one, value) in ranked}
