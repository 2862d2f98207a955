"""JSON schemas before they become a grammar: how wide they may be, and what may be passed over."""

import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from paradraft.errors import UserError
from paradraft.gateway.bodies.schema import Json

MAX_PASSED_OVER = 256  # different keywords in a request. The verifier refuses any further ones

_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_WITH_SCHEMAS = (*_ALTERNATIVES, "items", "prefixItems", "additionalItems", "additionalProperties")
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Even when it is lenient, llguidance refuses values of these that it cannot follow.
_MAY_FAIL = (
    *("$schema", "type", "required", "pattern", "patternProperties", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)


def check_width(schema: Json, limit: int) -> None:
    """The parser follows every optional property that may come next, and fails beyond its room."""
    if (width := max(map(_count_optional, _walk(schema)))) > limit:
        raise UserError(
            f"An object in the schema has {width} optional properties, and this server takes "
            f"{limit}. Make some of them required, or nest them."
        )


def pass_over_unenforceable(schemas: Sequence[Json]) -> list[Json]:
    """Each keyword is tried by itself: a chain of references could overflow this thread's stack."""
    schemas, places = deepcopy([*schemas]), dict[str, list[tuple[Json, str]]]()
    for schema in schemas:
        nodes = list(_walk(schema))
        ids = [str(node["$id"]) for node in nodes if "$id" in node]
        for node in nodes:
            if "$ref" in node and not _can_resolve(node["$ref"], schema, ids):
                del node["$ref"]
            for keyword in _MAY_FAIL:
                if keyword in node:
                    places.setdefault(_alone(node, keyword), []).append((node, keyword))
    for trial in islice(_find_failing(list(places)), MAX_PASSED_OVER):
        for node, keyword in places[trial]:
            del node[keyword]
    return schemas


def _walk(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for item in schema:
            yield from _walk(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _walk([schema.get(keyword) for keyword in _WITH_SCHEMAS])
        for keyword in _WITH_NAMED_SCHEMAS:
            if isinstance(named := schema.get(keyword), dict):
                yield from _walk(list(named.values()))


def _count_optional(node: Any) -> int:
    if not isinstance(node, dict):
        return 0
    names, required = node.get("properties"), node.get("required")
    optional = {*names} if isinstance(names, dict) else set()
    optional -= {*map(str, required)} if isinstance(required, list) else set()
    lists = [node[keyword] for keyword in _ALTERNATIVES if isinstance(node.get(keyword), list)]
    return len(optional) + sum(_count_optional(one) for listed in lists for one in listed)


def _can_resolve(reference: Any, schema: Json, ids: Sequence[str]) -> bool:
    document, _, pointer = str(reference).partition("#")
    if document:
        return any(own.endswith(document) for own in ids)
    found: Any = schema
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return len(ids) > 1  # it may start from a nested document
    return True


def _alone(node: Json, keyword: str) -> str:
    value = node[keyword]
    if keyword == "patternProperties" and isinstance(value, dict):
        value = dict.fromkeys(value, True)
    is_whole = node.get("type") == "integer"  # whose bounds are narrower
    return json.dumps({"type": "integer"} | {keyword: value} if is_whole else {keyword: value})


def _find_failing(trials: list[str]) -> Iterator[str]:
    """By halves, since nearly all pass."""
    properties = {str(number): json.loads(trial) for number, trial in enumerate(trials)}
    schema = {"properties": properties, "x-guidance": {"lenient": True}}
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    if not (trials and LLMatcher.validate_grammar(grammar)):
        return
    if len(trials) == 1:
        yield trials[0]
    else:
        yield from _find_failing(trials[: len(trials) // 2])
        yield from _find_failing(trials[len(trials) // 2 :])
