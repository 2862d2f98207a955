"""The body of /v1/messages, and of its count_tokens."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from paradraft.core.files import Json
from paradraft.gateway.dialects.anthropic.content import Text, Turn, read_system
from paradraft.gateway.dialects.fields import OneAnswerBody
from paradraft.gateway.dialects.transcript import Transcript
from paradraft.text.conversation import MAX_MESSAGES, ChatPrompt
from paradraft.text.job import Job
from paradraft.text.params import Stops
from paradraft.text.reasoning import Effort
from paradraft.text.schema import IdleValues, Schema, refusing
from paradraft.text.structure import MAX_TOOLS, FunctionName, JsonSchema, StructuredOutputsParams


class ClientTool(FunctionName):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or have no schema
    description: str | None = None
    input_schema: JsonSchema
    strict: bool = False

    def for_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"function": function | {"parameters": self.input_schema}}


class ToolUseChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class SchemaFormat(Schema):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Schema):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class Metadata(Schema):
    user_id: str | None = None


class MessagesBody(OneAnswerBody):
    idle_values: ClassVar[IdleValues] = {"mcp_servers": [[]], **refusing("container")}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = Field([])
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None
    stop_sequences: Stops = Field([])
    metadata: Metadata = Metadata()
    context_management: Any = None  # nothing is ever cleared, which it allows

    def as_prompt(self) -> ChatPrompt:
        transcript = Transcript()
        if system := read_system(self.system):
            transcript.add_text("system", system)
        for turn in self.messages:
            turn.add_to(transcript)
        last = transcript.messages[-1] if transcript.messages else {}
        return transcript.as_prompt(
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def as_job(self, api_key: str = "") -> Job:
        self.user = self.metadata.user_id or self.user
        wanted = self.output_config.format or self.output_format
        return self.make_job(
            self.as_prompt(),
            api_key,
            StructuredOutputsParams(json=wanted.definition) if wanted else None,
            stop=[*self.stop_sequences, *self.stop],
        )
