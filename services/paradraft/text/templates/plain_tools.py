"""A tool's schema in the few shapes that every template can print. No grammar reads it."""

from typing import Any

from paradraft.core.files import Json
from paradraft.text.formats.values import write_json


def simplify_tool(tool: Json) -> Json:
    function = tool["function"]
    parameters = _simplify({"type": "object"} | function.get("parameters", {}))
    whole = {"description": function.get("description", ""), "parameters": parameters}
    return tool | {"function": {"name": function["name"], **whole}}


def _simplify(schema: Any) -> Json:
    plain = {"description": ""} | (schema if isinstance(schema, dict) else {})
    kinds = kind if isinstance(kind := plain.get("type"), list) else [kind]
    plain["type"] = next((one for one in kinds if one not in (None, "null")), "string")
    if not isinstance(plain.get("default", ""), str):
        plain["default"] = write_json(plain["default"])
    if plain["type"] == "array":
        plain["items"] = _simplify(plain.get("items"))
    if plain["type"] == "object":
        named = given if isinstance(given := plain.get("properties"), dict) else {}
        plain["properties"] = {key: _simplify(value) for key, value in named.items()}
    return plain
