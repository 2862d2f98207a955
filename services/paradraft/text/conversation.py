"""Messages and tools, in the shapes that chat templates are written for."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from paradraft.core.files import Json
from paradraft.text.reasoning import Effort
from paradraft.text.schema import MAX_FIELDS, IdleValues, Schema, invalid, refusing
from paradraft.text.structure import (
    MAX_TOOLS,
    Function,
    FunctionName,
    NamedToolChoice,
    Tool,
)

MAX_MESSAGES = 4096
MAX_PARTS = 1024


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Schema):
    type: Literal["text"]
    text: str


class CalledFunction(FunctionName):
    arguments: str = ""


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        arguments: Any = self.function.arguments or "{}"
        with suppress(ValueError):  # a model may have written them wrongly
            arguments = from_json(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(Schema):
    idle_values: ClassVar[IdleValues] = {
        **refusing("audio", "function_call"),
        **{"images": [[]], "prefix": [False], "refusal": [""]},
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        Field(default_factory=list, max_length=MAX_PARTS, fail_fast=True),
        BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart]),
    ]
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its older name
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("it needs a 'content'")
        if self.role != "assistant" and (self.tool_calls or self._reasoning):
            raise ValueError("only an assistant has 'tool_calls' or 'reasoning'")
        return self

    @property
    def _reasoning(self) -> str | None:
        return self.reasoning or self.reasoning_content

    def for_template(self) -> Json:
        """Templates ask whether a key is there, so empty ones are left out."""
        optional = {
            "name": self.name,
            "reasoning": self._reasoning,
            "reasoning_content": self._reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            **{key: value for key, value in optional.items() if value},
        }


class Conversation(Schema):
    """What goes to the chat template."""

    idle_values: ClassVar[IdleValues] = {
        "documents": [[]],
        "functions": [[]],
        **refusing("chat_template"),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Json = Field({}, max_length=MAX_FIELDS)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def shown_tools(self) -> list[Tool]:
        return self.tools


class ChatPrompt(Conversation):
    """A conversation, and which tools its answer may call."""

    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def shown_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.shown_tools]
        if isinstance(self.tool_choice, NamedToolChoice):
            return [one for one in functions if one.name == self.tool_choice.function.name]
        return functions

    @property
    def begun_text(self) -> str:
        return self.messages[-1].for_template()["content"] if self.continue_final_message else ""

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedToolChoice)

    def check_tools(self, *, has_structure: bool) -> None:
        if self.must_call and not self.callable_functions:
            raise invalid("tool_choice", "'tools' has no such function")
        if self.must_call and has_structure:
            raise invalid("tool_choice", "a forced call leaves no answer to give a format to")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise invalid("tools", "two have the same name")
