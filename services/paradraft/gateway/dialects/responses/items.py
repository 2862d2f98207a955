"""The Responses API's input items, as a chat's messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paradraft.gateway.dialects.responses.tools import INPUT, qualify
from paradraft.gateway.dialects.transcript import Transcript, with_text_only
from paradraft.text.conversation import MAX_PARTS, as_parts
from paradraft.text.formats.values import write_json
from paradraft.text.schema import Schema
from paradraft.text.structure import FunctionName


class Part(Schema):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Parts = Annotated[
    list[Part],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[Part]),
]


class MessageItem(Schema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_text(self.role, _join(self.content))


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Parts = Field([])
    summary: Parts = Field([])

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_reasoning(_join(self.content or self.summary))


class CallItem(FunctionName):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def add_to(self, transcript: Transcript) -> None:
        is_custom = self.type == "custom_tool_call"
        arguments = write_json({INPUT: self.input}) if is_custom else self.arguments
        transcript.add_call(self.call_id, qualify(self.name, self.namespace), arguments)


class OutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Parts, BeforeValidator(with_text_only)] = Field([])

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, _join(self.output))


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        raise ValueError(
            "an 'item_reference' cannot be followed. Set 'store' to false in the client"
        )
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def _join(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)
