"""The fields that chat and text completions share."""

import json
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from paradraft.core import generation
from paradraft.gateway.bodies.schema import IdleValues, Schema, invalid
from paradraft.gateway.bodies.structure import ResponseFormat, StructuredOutputs

MAX_N = 128
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 4096

NumTop = Annotated[int, Field(ge=0, le=generation.MAX_TOP_LOGPROBS)]
Bias = Annotated[float, Field(ge=-generation.MAX_BIAS, le=generation.MAX_BIAS)]
TokenName = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_count(biases: Any) -> Any:
    """pydantic would first describe every bad entry."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise ValueError(f"it has more than {MAX_BIASED_TOKENS} tokens")
    return biases


class ModelBody(Schema):
    model: str | None = Field(None, max_length=4096)


class SamplingFields(Schema):
    """Those that a model's generation config may set for a request that does not."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(
        1.0, ge=generation.MIN_REPETITION_PENALTY, le=generation.MAX_REPETITION_PENALTY
    )


class StreamOptions(Schema):
    idle_values: ClassVar[IdleValues] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ModelBody, SamplingFields):
    idle_values: ClassVar[IdleValues] = {
        "best_of": [1],
        "use_beam_search": [False],
        "bad_words": [[]],
        "seed": [-1],  # llama.cpp's way to ask for none
        "priority": [0],
        "metadata": [{}],
        "service_tier": ["auto", "default"],
    }

    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: Annotated[dict[TokenName, Bias], BeforeValidator(_check_count)] = Field({})
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        BeforeValidator(_as_list),
    ] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumTop | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_metrics: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    speculation: bool = True
    learn: bool = True
    store: bool | None = None  # only false, which asks as `"learn": false` does
    cache_salt: str = Field("", max_length=256)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None  # only a label

    @cached_property
    def structure(self) -> StructuredOutputs | None:
        by_format = self.response_format.as_structured_outputs() if self.response_format else None
        if by_format and self.structured_outputs:
            raise invalid("structured_outputs", "it cannot go with a 'response_format'")
        return by_format or self.structured_outputs

    def cache_owner(self, api_key: str) -> str:
        """A hit shows that someone has sent that text before, so only one party may share it."""
        party = self.cache_salt or [self.user or "", self.safety_identifier or ""]
        return sha256(json.dumps([api_key, party]).encode()).hexdigest()

    def check_combinations(self) -> None:
        if self.store:
            raise invalid("store", "completions cannot be stored for later retrieval")
        if not self.stream and self.stream_options.model_fields_set:
            raise invalid("stream_options", "it needs 'stream': true")
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "a stream has no place for them")
