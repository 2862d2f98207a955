"""How much a model may reason: by what its template is told, and by a budget of tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from paradraft.core.files import Json
from paradraft.core.generation import Logprobs, Output, Request

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# For a template that knows no levels. Higher ones have no limit.
TOKENS_BY_EFFORT: dict[Effort | None, int] = {"minimal": 256, "low": 1024, "medium": 8192}
_KNOWN_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def describe_effort(effort: Effort | None) -> Json:
    """A template's variables."""
    if not effort:
        return {}
    level = _KNOWN_LEVELS.get(effort, effort)
    return {"enable_thinking": effort != "none", "reasoning_effort": level}


class Budget(NamedTuple):
    """Once it is spent, the reasoning is ended for the model, and a new request goes on."""

    num_tokens: int
    ending: Sequence[int]
    grammar: str  # of the rest

    def end_reasoning(self, request: Request) -> Output:
        count, ending = request.num_logprobs, self.ending
        certain = [Logprobs(0, [(token, 0)][:count]) for token in ending if count is not None]
        return Output(0, ending, None, certain)

    def go_on(self, request: Request, generated: Sequence[int]) -> Request:
        """As a longer prompt, because vLLM cannot resume a grammar or a penalty."""
        min_tokens = max(0, request.rules.min_tokens - len(generated))
        return replace(
            request,
            prompt=[*request.prompt, *generated],
            max_tokens=request.max_tokens - len(generated),
            rules=replace(request.rules, grammar=self.grammar, min_tokens=min_tokens),
            num_prompt_logprobs=None,
        )
