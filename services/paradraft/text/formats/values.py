"""The type of a value that is written without quotes, which only its schema can tell."""

import ast
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from paradraft.core.files import Json
from paradraft.text.json_schemas import list_alternatives

MAX_PYTHON_LENGTH = 2**16
MAX_WAYS = 64

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_json(text: str) -> Any:
    """Raises ValueError for all that could not be written again, such as 1e999."""
    json.dumps(value := from_json(text), allow_nan=False)
    return value


def list_choices(schema: Json) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def list_ways(parameters: Json) -> list[Json]:
    """In which a call's arguments may go together."""
    return list_alternatives(parameters, parameters, MAX_WAYS)


def find_types(parameters: Json, key: str) -> set[str]:
    """Of one argument. "any" if its schema names none."""
    schemas = {}
    for way in list_ways(parameters):
        named = given if isinstance(given := way.get("properties"), dict) else {}
        if schema := named.get(key, way.get("additionalProperties")):
            schemas[id(schema)] = schema
    types: set[str] = set()
    for schema in schemas.values():
        for one in list_alternatives(schema, parameters):
            chosen = {_TYPES[type(value)] for value in list_choices(one)}
            types |= chosen or {str(one.get("type", "any"))}
    return types | {"integer"} if "number" in types else types or {"any"}


def read_bare(text: str, types: Collection[str]) -> Any:
    """It stays text unless it spells a value that may stand there."""
    with suppress(ValueError):
        value = _read_literal(text.strip())
        if isinstance(value, str):
            return text if {"string", "any"} & {*types} else value
        if _TYPES[type(value)] in types or "string" not in types:
            return value
    return text


def _read_literal(text: str) -> Any:
    """Some templates show values as Python prints them, and their models do the same."""
    with suppress(ValueError):
        return read_json(text)
    if len(text) <= MAX_PYTHON_LENGTH and text.startswith(("{", "[", "True", "False", "None")):
        with suppress(SyntaxError, TypeError, MemoryError, RecursionError):
            return read_json(json.dumps(ast.literal_eval(text)))
    raise ValueError("not a literal")
