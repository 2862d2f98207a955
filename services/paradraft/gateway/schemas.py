"""Request bodies. A field is honoured or refused by name, never ignored."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.tokenizer import Tokenizer
from paradraft.generation import MAX_TOP_LOGPROBS
from paradraft.sampling import Sampling

MAX_FIELDS = 100
MAX_MESSAGES = 4096
MAX_PARTS = 64
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256

IdleValues = dict[str, list[Any]]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that are not implemented, with the values that ask for nothing. Clients send those.
    idle_values: ClassVar[IdleValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:  # pydantic would describe each one
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and not any(_is_same(value, idle) for idle in cls.idle_values.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            problem = error.errors(include_input=False)[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise ApiError(400, f"The body is not a valid JSON object: {reason}.")
        field = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            message = f"'{field}' is not supported, or not with this value."
            raise ApiError(400, message, param=field, code="unsupported_parameter")
        raise ApiError(400, f"Invalid '{field}': {reason}.", param=field)


def _is_same(value: Any, other: Any) -> bool:
    """Unlike ==, tells `logprobs: 0`, which asks for some, from `logprobs: false`."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


class StreamOptions(Schema):
    idle_values: ClassVar[IdleValues] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Schema):
    idle_values: ClassVar[IdleValues] = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "logit_bias": [{}],
        "presence_penalty": [0],
        "frequency_penalty": [0],
        "repetition_penalty": [1],
        "min_p": [0],
        "min_tokens": [0],
        "stop_token_ids": [[]],
        "skip_special_tokens": [True],
        "include_stop_str_in_output": [False],
        "response_format": [{"type": "text"}],
        "tools": [[]],
        "tool_choice": ["none", "auto"],  # alike when there are no tools
        "parallel_tool_calls": [True, False],
        "store": [False],
    }

    model: str | None = Field(None, max_length=4096)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        BeforeValidator(_as_list),
    ] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    ignore_eos: bool = False
    speculation: bool = True
    return_tokens_as_token_ids: bool = False
    cache_salt: str = Field("", max_length=256)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # only labels a request, as it does at OpenAI

    def make_sampling(self) -> Sampling:
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return Sampling(self.temperature, self.top_p, max(self.top_k, 0), seed)


class CompletionBody(GenerationBody):
    idle_values: ClassVar[IdleValues] = GenerationBody.idle_values | {
        "logprobs": [False],
        "top_logprobs": [0],
    }

    prompt: str | list[int]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @pydantic.field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> str | list[int]:
        match prompt:
            case str(text) | [str(text)]:
                return text
            case [list(ids)] | list(ids) if all(type(id_) is int for id_ in ids):
                return ids
        raise ValueError("send one text or one list of token ids; batches are not supported")

    def encode(self, tokenizer: Tokenizer, limit: int) -> list[int]:
        return tokenizer.encode(self.prompt, limit) if isinstance(self.prompt, str) else self.prompt


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Message(Schema):
    idle_values: ClassVar[IdleValues] = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True), BeforeValidator(_as_parts)
    ]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message if self.name is None else {**message, "name": self.name}


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @pydantic.field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, others: pydantic.ValidationInfo) -> int:
        if count and not others.data.get("logprobs"):
            raise ValueError("it needs 'logprobs': true")
        return count

    @model_validator(mode="after")
    def _merge_limits(self) -> Self:
        self.max_tokens = min(
            filter(None, [self.max_tokens, self.max_completion_tokens]), default=None
        )
        return self

    def encode(self, tokenizer: Tokenizer, limit: int) -> list[int]:
        return tokenizer.encode_chat([message.for_template() for message in self.messages], limit)
