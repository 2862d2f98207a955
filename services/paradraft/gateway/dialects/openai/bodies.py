"""The bodies of /v1/chat/completions and /v1/completions."""

import json
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, model_validator

from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import Job, TextPrompts
from paradraft.text.params import MAX_BIASED_TOKENS, Bias, NumTop, SamplingFields, SamplingParams
from paradraft.text.schema import IdleValues, Schema, invalid
from paradraft.text.structure import JsonSchema, LenientSchema, StructuredOutputsParams

MAX_CHOICES = 256  # prompts times n

TokenName = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


def _check_count(biases: Any) -> Any:
    """pydantic would first describe every bad entry."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise ValueError(f"it has more than {MAX_BIASED_TOKENS} tokens")
    return biases


class NamedSchema(Schema):
    definition: JsonSchema = Field(alias="schema")
    name: str | None = None  # this and the description only label it
    description: str | None = None
    strict: bool = True


class ResponseFormat(Schema):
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
    idle_values: ClassVar[IdleValues] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Schema):
    model: str | None = Field(None, max_length=4096)


class GenerationBody(ModelBody, SamplingFields):
    idle_values: ClassVar[IdleValues] = SamplingFields.idle_values | {
        "best_of": [1],
        "use_beam_search": [False],
        "bad_words": [[]],
        "priority": [0],
        "metadata": [{}],
        "service_tier": ["auto", "default"],
    }

    logit_bias: Annotated[dict[TokenName, Bias], BeforeValidator(_check_count)] = Field({})
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_metrics: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    learn: bool = True
    store: bool | None = None  # only false, which asks as `"learn": false` does
    cache_salt: str = Field("", max_length=256)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None  # only a label

    def _make_job(self, prompt: ChatPrompt | TextPrompts, num_top: int | None, key: str) -> Job:
        by_format = self.response_format.as_structured_outputs() if self.response_format else None
        if by_format and self.structured_outputs:
            raise invalid("structured_outputs", "it cannot go with a 'response_format'")
        if self.store:
            raise invalid("store", "completions cannot be stored for later retrieval")
        if not self.stream and self.stream_options.model_fields_set:
            raise invalid("stream_options", "it needs 'stream': true")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "a stream has no place for them")
        given = self.model_fields_set & SamplingFields.model_fields.keys()
        fields: dict[str, Any] = {name: getattr(self, name) for name in given} | {
            "logprobs": num_top,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "structured_outputs": by_format or self.structured_outputs,
        }
        # A cache hit shows that someone has sent that text before, so only one party may share it.
        party = self.cache_salt or [self.user or "", self.safety_identifier or ""]
        return Job(
            prompt,
            SamplingParams.model_construct(**fields),
            is_stream=self.stream,
            cache_owner=sha256(json.dumps([key, party]).encode()).hexdigest(),
            party="salt" if self.cache_salt else "user" if self.user else None,
            may_record=self.learn and self.store is None,
            counts_drafts=self.return_metrics,
        )


class ChatBody(ChatPrompt, GenerationBody):
    idle_values: ClassVar[IdleValues] = GenerationBody.idle_values | {
        "echo": [False],
        "modalities": [["text"]],
    }

    max_completion_tokens: int | None = Field(None, ge=1)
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
        limits = filter(None, [self.max_tokens, self.max_completion_tokens])
        self.max_tokens = min(limits, default=None)
        return self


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
