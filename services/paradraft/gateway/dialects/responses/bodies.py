"""The body of /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from paradraft.core.files import Json
from paradraft.gateway.dialects.fields import OneAnswerBody, TokenLimit, lowest
from paradraft.gateway.dialects.responses.items import Item
from paradraft.gateway.dialects.responses.tools import ResponseTool, list_offered
from paradraft.gateway.dialects.transcript import Transcript
from paradraft.text.conversation import MAX_MESSAGES
from paradraft.text.job import Job
from paradraft.text.schema import IdleValues, Schema, invalid, refusing
from paradraft.text.structure import (
    MAX_TOOLS,
    FunctionName,
    JsonSchema,
    LenientSchema,
    StructuredOutputsParams,
)

MAX_ITEMS = 4 * MAX_MESSAGES


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: JsonSchema | None = Field(default=None, alias="schema")
    name: str | None = None  # this and the description only label it
    description: str | None = None
    strict: bool = True

    def as_structured_outputs(self) -> StructuredOutputsParams | None:
        if (self.type == "json_schema") != (self.definition is not None):
            raise invalid("text.format", "the type 'json_schema' and a 'schema' go together")
        if self.definition is not None:
            return (StructuredOutputsParams if self.strict else LenientSchema)(json=self.definition)
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class TextConfig(Schema):
    idle_values: ClassVar[IdleValues] = {"verbosity": ["medium"]}

    format: TextFormat = TextFormat()


class ChosenTool(FunctionName):
    type: Literal["function", "custom"]


class ResponseBody(OneAnswerBody):
    idle_values: ClassVar[IdleValues] = {
        **refusing("conversation", "prompt"),
        **{"background": [False], "context_management": [[]]},
    }

    input: Annotated[
        list[Item],
        Field(default_factory=list, max_length=MAX_ITEMS, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    tools: list[ResponseTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    max_output_tokens: TokenLimit | None = None
    include: list[str] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"  # with either, an overflow is refused
    metadata: Json = Field({})

    def go_on(self, earlier: list[Json]) -> Transcript:
        """Without the instructions, which a later response does not inherit."""
        transcript = Transcript(earlier)
        for item in self.input:
            item.add_to(transcript)
        return transcript

    def as_job(self, transcript: Transcript, api_key: str) -> Job:
        if "message.output_text.logprobs" in self.include:
            raise invalid("include", "logprobs come only from /v1/chat/completions")
        if not (transcript.messages or self.instructions):
            raise invalid("input", "it is empty")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        prompt = Transcript([*system, *transcript.messages]).as_prompt(
            tools=[one.for_chat() for one in list_offered(self.tools)],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        limit = lowest(self.max_tokens, self.max_output_tokens)
        structure = self.text.format.as_structured_outputs()
        return self.make_job(prompt, api_key, structure, max_tokens=limit)
