"""How an answer is generated, whoever asks for it."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from paradraft.core import generation
from paradraft.text.schema import IdleValues, Schema
from paradraft.text.structure import StructuredOutputsParams

MAX_N = 128
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 4096
MAX_PREDICTED_PARTS = 4096

NumTop = Annotated[int, Field(ge=0, le=generation.MAX_TOP_LOGPROBS)]
Bias = Annotated[float, Field(ge=-generation.MAX_BIAS, le=generation.MAX_BIAS)]


def _as_stops(value: Any) -> Any:
    """An empty one asks for nothing."""
    listed = [value] if isinstance(value, str) else value
    return [stop for stop in listed if stop != ""] if isinstance(listed, list) else listed


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(_as_stops),
]


def _as_prediction(value: Any) -> Any:
    return {"content": value} if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


class PredictedText(Schema):
    type: Literal["text"] = "text"
    text: str


class Prediction(Schema):
    type: Literal["content"] = "content"
    content: Annotated[list[PredictedText], BeforeValidator(_as_parts)] = Field(
        max_length=MAX_PREDICTED_PARTS, fail_fast=True
    )

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class DrawFields(Schema):
    """Those that a model's generation config may set for a request that does not."""

    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(
        default=1.0, ge=generation.MIN_REPETITION_PENALTY, le=generation.MAX_REPETITION_PENALTY
    )


class SamplingFields(DrawFields):
    """Those that Python and OpenAI's JSON spell alike."""

    idle_values: ClassVar[IdleValues] = {"seed": [-1], "thinking_token_budget": [-1]}  # for none

    n: int = Field(default=1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    thinking_token_budget: int | None = Field(default=None, ge=0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    structured_outputs: StructuredOutputsParams | None = None
    stop: Stops = Field(default=[])
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumTop | None = None
    speculation: bool = True
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    prediction: Annotated[Prediction, BeforeValidator(_as_prediction)] | None = None


class SamplingParams(SamplingFields):
    """vLLM's names, with the server's defaults: what is not set follows the model's config."""

    model_config = ConfigDict(strict=False)
    passes_over_unknown: ClassVar[bool] = False

    logprobs: NumTop | None = None  # alternatives for each token
    logit_bias: dict[int, Bias] = Field(default={}, max_length=MAX_BIASED_TOKENS)
