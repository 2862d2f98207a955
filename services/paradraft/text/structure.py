"""The fields that give an answer a structure: formats, grammars and tools."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from paradraft.core.files import Json
from paradraft.text.schema import IdleValues, Schema, refusing

MAX_SCHEMA_LENGTH = 2**18  # of a regex or a grammar too, in characters
MAX_SCHEMA_DEPTH = 64
MAX_ALTERNATIVES = 10_000
MAX_TOOLS = 512


def _check_size(schema: Json) -> Json:
    if len(json.dumps(schema, allow_nan=False, ensure_ascii=False)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"it is longer than {MAX_SCHEMA_LENGTH} characters")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        values = (v for node in level for v in (node.values() if isinstance(node, dict) else node))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"it is nested deeper than {MAX_SCHEMA_DEPTH} levels")
    return schema


def _parse_text(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


JsonSchema = Annotated[Json, AfterValidator(_check_size)]
GrammarText = Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_LENGTH)]


class StructuredOutputsParams(Schema):
    """One of a JSON schema, any JSON object, a regex, a list of choices, or a grammar."""

    is_strict: ClassVar[bool] = True
    passes_over_unknown: ClassVar[bool] = False
    idle_values: ClassVar[IdleValues] = {
        "json_object": [False],
        "disable_any_whitespace": [True, False],  # JSON never has free whitespace here
        "disable_additional_properties": [False],
    }

    json_schema: Annotated[JsonSchema, BeforeValidator(_parse_text)] | None = Field(
        default=None, alias="json"
    )
    json_object: bool = False
    regex: GrammarText | None = None
    choice: list[str] | None = Field(
        default=None, min_length=1, max_length=MAX_ALTERNATIVES, fail_fast=True
    )
    grammar: GrammarText | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of 'json', 'json_object', 'regex', 'choice' and 'grammar'")
        return self


class LenientSchema(StructuredOutputsParams):
    is_strict: ClassVar[bool] = False


class FunctionName(Schema):
    name: str = Field(min_length=1, max_length=256)


class Function(FunctionName):
    idle_values: ClassVar[IdleValues] = refusing("input_schema", "params", "arguments")

    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False


class Tool(Schema):
    idle_values: ClassVar[IdleValues] = refusing("strict", "parameters")  # those of its function

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        function = self.function.model_dump(exclude_none=True, exclude={"strict"})
        return {"type": self.type, "function": function}


class NamedToolChoice(Schema):
    type: Literal["function"] = "function"
    function: FunctionName
