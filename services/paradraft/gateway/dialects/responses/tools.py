"""The Responses API's tools, each of which the model sees as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from paradraft.core.files import Json
from paradraft.text.schema import IdleValues, Schema, refusing
from paradraft.text.structure import MAX_TOOLS, Function, FunctionName, GrammarText

INPUT = "input"  # the one argument of a custom tool


class FunctionTool(Function):
    type: Literal["function"]

    def as_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: GrammarText | None = None


class CustomTool(FunctionName):
    """It takes free text. A Lark grammar cannot be enforced in a string, so it is only shown."""

    type: Literal["custom"]
    description: str | None = None
    format: InputFormat = InputFormat()

    def as_function(self) -> Json:
        text, definition = {"type": "string"}, self.format.definition
        if definition and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{definition.removeprefix('^').removesuffix('$')})$"
        elif definition:
            text["description"] = f"It must follow this Lark grammar:\n{definition}"
        parameters: Json = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        function = {"name": self.name, "description": self.description, "strict": "pattern" in text}
        return function | {"parameters": parameters | {"additionalProperties": False}}


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class HostedTool(Schema):
    """Such as web search. Codex always lists some, so the model is simply not offered them."""

    idle_values: ClassVar[IdleValues] = refusing("name")  # a function whose type has a slip

    type: str


def _kind_of(tool: Any) -> str:
    kind = tool.get("type", "function") if isinstance(tool, dict) else getattr(tool, "type", "")
    return kind if kind in ("function", "custom", "namespace") else "hosted"


ResponseTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind_of),
]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return qualify(self.tool.name, self.namespace)

    def for_chat(self) -> Json:
        return {"function": self.tool.as_function() | {"name": self.full_name}}


def list_offered(tools: Sequence[ResponseTool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Offered(member, tool.name) for member in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield Offered(tool)


def qualify(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
