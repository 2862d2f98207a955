"""The bodies of /v1/completions, /tokenize for a text, and /detokenize."""

from typing import Any, ClassVar

import pydantic
from pydantic import Field

from paradraft.gateway.bodies.generation import GenerationBody, ModelBody, NumTop
from paradraft.gateway.bodies.schema import IdleValues, invalid

MAX_CHOICES = 256  # prompts times n
MAX_TOKENIZED = 2**18


class CompletionBody(GenerationBody):
    idle_values: ClassVar[IdleValues] = GenerationBody.idle_values | {
        "logprobs": [False],
        "top_logprobs": [0],
        "suffix": [""],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
    }

    prompts: list[str | list[int]] = Field(alias="prompt")
    max_tokens: int | None = Field(None, ge=0)
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumTop | None = None

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @pydantic.field_validator(
        "prompts",
        mode="plain",
        json_schema_input_type=str | list[int] | list[str] | list[list[int]],
    )
    @classmethod
    def _as_batch(cls, prompt: Any) -> list[str | list[int]]:
        if _is_one_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_one_prompt, prompt)):
            return prompt
        raise ValueError("send a text, a list of token ids, or a list of either")

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise invalid("max_tokens", "0 needs 'echo' or 'prompt_logprobs'")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times 'n' are more than {MAX_CHOICES}")


def _is_one_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int})


class TokenizeTextBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(max_length=MAX_TOKENIZED, fail_fast=True)
