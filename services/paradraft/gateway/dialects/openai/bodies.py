"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, model_validator

from paradraft.gateway.dialects.fields import GenerationBody, TokenLimit, lowest
from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import Job, TextPrompts
from paradraft.text.params import NumTop
from paradraft.text.schema import IdleValues, Schema, invalid, refusing
from paradraft.text.structure import JsonSchema, LenientSchema, StructuredOutputsParams

MAX_CHOICES = 256  # prompts times n


class NamedSchema(Schema):
    definition: JsonSchema = Field(alias="schema")
    name: str | None = None  # this and the description only label it
    description: str | None = None
    strict: bool = True


class ResponseFormat(Schema):
    idle_values: ClassVar[IdleValues] = refusing("schema", "regex", "grammar")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type 'json_schema' and the field 'json_schema' go together")
        return self

    def as_structured_outputs(self) -> StructuredOutputsParams | None:
        if self.json_schema:
            kind = StructuredOutputsParams if self.json_schema.strict else LenientSchema
            return kind(json=self.json_schema.definition)
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody):
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _make_job(self, prompt: ChatPrompt | TextPrompts, num_top: int | None, key: str) -> Job:
        by_format = self.response_format.as_structured_outputs() if self.response_format else None
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "a stream has no place for them")
        return self.make_job(prompt, key, by_format, logprobs=num_top)


class ChatBody(ChatPrompt, ChoicesBody):
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0

    def as_job(self, api_key: str = "") -> Job:
        return self._make_job(self, self.top_logprobs if self.logprobs else None, api_key)

    @pydantic.field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, others: pydantic.ValidationInfo) -> int:
        if count and not others.data.get("logprobs"):
            raise ValueError("it needs 'logprobs': true")
        return count

    @model_validator(mode="after")
    def _merge_limits(self) -> Self:
        self.max_tokens = lowest(self.max_tokens, self.max_completion_tokens)
        return self


class CompletionBody(ChoicesBody):
    idle_values: ClassVar[IdleValues] = {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
    }

    prompts: list[str | list[int]] = Field(alias="prompt")
    max_tokens: int | None = Field(None, ge=0)
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumTop | None = None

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

    def as_job(self, api_key: str = "") -> Job:
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise invalid("max_tokens", "0 needs 'echo' or 'prompt_logprobs'")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times 'n' are more than {MAX_CHOICES}")
        prompts = TextPrompts(self.prompts, self.add_special_tokens, self.echo)
        return self._make_job(prompts, self.logprobs, api_key)


def _is_one_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int})
