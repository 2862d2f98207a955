"""Anthropic's messages and their blocks, as a chat's."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from paradraft.core.files import Json
from paradraft.gateway.dialects.transcript import Transcript, with_text_only
from paradraft.text.conversation import MAX_PARTS, TextPart, as_parts
from paradraft.text.formats.values import write_json
from paradraft.text.schema import Schema, invalid
from paradraft.text.structure import FunctionName

# Claude Code opens its system prompt with one that varies, which would spoil the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"

Text = Annotated[
    list[TextPart],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart]),
]


class ThinkingBlock(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(FunctionName):
    type: Literal["tool_use"]
    id: str
    input: Json = Field({})


class ToolResultBlock(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Text, BeforeValidator(with_text_only)] = Field([])
    is_error: bool = False


ContentBlock = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Schema):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[ContentBlock],
        Field(max_length=MAX_PARTS, fail_fast=True),
        BeforeValidator(as_parts, json_schema_input_type=str | list[ContentBlock]),
    ]

    def add_to(self, transcript: Transcript) -> None:
        if not self.content:
            transcript.add_text(self.role, "")
        for _, run in groupby(self.content, type):
            blocks = list(run)
            if texts := [block for block in blocks if isinstance(block, TextPart)]:
                transcript.add_text(self.role, join(texts))
                continue
            for block in blocks:
                self._add_block(block, transcript)

    def _add_block(self, block: ContentBlock, transcript: Transcript) -> None:
        match self.role, block:
            case "assistant", ThinkingBlock(thinking=text):
                transcript.add_reasoning(text)
            case "assistant", ToolUseBlock(id=call_id, name=name, input=arguments):
                transcript.add_call(call_id, name, write_json(arguments))
            case "user", ToolResultBlock(tool_use_id=call_id, content=parts, is_error=has_failed):
                transcript.add_result(call_id, "Error: " * has_failed + join(parts))
            case _:
                raise invalid("messages", f"the role '{self.role}' has no '{block.type}' blocks")


def join(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def read_system(parts: list[TextPart]) -> str:
    first, *others = [part.text for part in parts] or [""]
    if first.startswith(BILLING_HEADER):
        first = first.partition("\n")[2].lstrip("\n")
    return "\n".join([first, *others] if first else others)
