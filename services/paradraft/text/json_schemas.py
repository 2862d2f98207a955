"""JSON schemas before they become a grammar: how wide they may be, and what may be passed over."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from paradraft.core.errors import UserError
from paradraft.core.files import Json

MAX_REFERENCE_DEPTH = 64  # to which widths are added up
MAX_PASSED_OVER = 256  # different keywords in a request. The verifier refuses any further ones
MAX_EXPANSIONS = 1024  # of one value's references and alternatives

_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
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

    def count_first(node: Any, depth: int) -> int:
        """Those that may open an object of that schema."""
        if not isinstance(node, dict) or depth > MAX_REFERENCE_DEPTH:
            return 0
        if id(node) not in counted:
            counted[id(node)] = 0  # for a reference back to it
            others = [_resolve(node.get("$ref"), schema), *_alternatives(node)]
            counted[id(node)] = _runs(node)[0] + sum(count_first(one, depth + 1) for one in others)
        return counted[id(node)]

    counted: dict[int, int] = {}
    width = max(max(count_first(node, 0), *_runs(node)) for node in _reach(schema))
    if width > limit:
        raise UserError(
            f"The schema has {width} optional properties in a row, and this server takes "
            f"{limit}. Make some of them required, or nest them."
        )


def pass_over_unenforceable(schemas: Sequence[Json]) -> list[Json]:
    """Each keyword is tried by itself: a chain of references could overflow this thread's stack."""
    schemas, places = deepcopy([*schemas]), dict[str, list[tuple[Json, str]]]()
    for schema in schemas:
        nodes = _reach(schema)
        names = {str(node["$id"]) for node in nodes if "$id" in node}
        names |= {f"#{node['$anchor']}" for node in nodes if "$anchor" in node}
        for node in nodes:
            if "$ref" in node and not _can_resolve(str(node["$ref"]), schema, names):
                del node["$ref"]
            for keyword in _MAY_FAIL:
                if keyword in node:
                    places.setdefault(_alone(node, keyword), []).append((node, keyword))
    for trial in islice(_find_failing(list(places)), MAX_PASSED_OVER):
        for node, keyword in places[trial]:
            del node[keyword]
            if keyword == "patternProperties":  # or it would forbid what those allowed
                node.pop("additionalProperties", None)
    return schemas


def list_alternatives(node: Any, schema: Json, limit: int = MAX_EXPANSIONS) -> list[Json]:
    """Plain schemas, of which a value must fit one. What cannot be unfolded keeps its keyword."""
    found, waiting = list[Json](), [node if isinstance(node, dict) else {}]
    for _ in range(limit):
        if not waiting or len(waiting) > limit:
            break
        if parts := _unfold(one := waiting.pop(), schema):
            waiting += reversed(parts)
        else:
            found.append(one)
    return [*found, {"anyOf": [{}]}] if waiting else found


def detach(node: Json, schema: Json) -> Json:
    """A part of a schema as one of its own, with what its references point to."""
    numbers, targets = dict[str, int](), [node]

    def renumber(found: re.Match[str]) -> str:
        if (target := _resolve(json.loads(found[1]), schema)) is None:
            return found[0]
        if found[1] not in numbers:
            numbers[found[1]] = len(targets)
            targets.append(target)
        return f'"$ref": "#/$defs/{numbers[found[1]]}"'

    # The list grows while it is read.
    own, *others = (json.loads(_REFERENCE.sub(renumber, json.dumps(one))) for one in targets)
    return own | {"$defs": {str(number): one for number, one in enumerate(others, 1)}}


def _unfold(node: Json, schema: Json) -> list[Json]:
    listed, together = node.get("type"), node.get("allOf")
    ways = {
        "$ref": [_resolve(node.get("$ref"), schema)],
        "anyOf": node.get("anyOf"),
        "oneOf": node.get("oneOf"),
        "allOf": together[:1] if isinstance(together, list) else None,
        "type": [{"type": one} for one in listed] if isinstance(listed, list) else None,
    }
    for keyword, parts in ways.items():
        if isinstance(parts, list) and parts and all(isinstance(one, dict) for one in parts):
            rest = {key: value for key, value in node.items() if key != keyword}
            rest |= {"allOf": node["allOf"][1:]} if keyword == "allOf" else {}
            return [_merge(rest, part) for part in parts]
    return []


def _merge(outer: Json, inner: Json) -> Json:
    merged = outer | inner
    for keyword in outer.keys() & inner.keys():
        first, second = outer[keyword], inner[keyword]
        if (
            keyword in ("required", "allOf")
            and isinstance(first, list)
            and isinstance(second, list)
        ):
            merged[keyword] = first + second
        elif keyword == "properties" and isinstance(first, dict) and isinstance(second, dict):
            both = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            merged[keyword] = first | second | both
    return merged


def _reach(schema: Json) -> list[Json]:
    """Every schema within it, and those that its references point to."""
    found: dict[int, Json] = {}
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), list):
            waiting += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            waiting += [_resolve(node.get("$ref"), schema), *map(node.get, _WITH_SCHEMAS)]
            for named in map(node.get, _WITH_NAMED_SCHEMAS):
                waiting += named.values() if isinstance(named, dict) else ()
    return list(found.values())


def _alternatives(node: Json) -> list[Any]:
    lists = (node.get(keyword) for keyword in _ALTERNATIVES)
    return [one for listed in lists if isinstance(listed, list) for one in listed]


def _runs(node: Json) -> list[int]:
    """How many optional properties lie before, between and after the required ones."""
    names, listed, runs = node.get("properties"), node.get("required"), [0]
    required = {*map(str, listed)} if isinstance(listed, list) else set()
    for name in names if isinstance(names, dict) else ():
        runs[-1:] = [runs[-1], 0] if name in required else [runs[-1] + 1]
    return runs


def _resolve(reference: Any, schema: Json) -> Any:
    """None unless it is a path within the schema."""
    if not (isinstance(reference, str) and re.fullmatch(r"#(/.*)?", reference)):
        return None
    found: Any = schema
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _can_resolve(reference: str, schema: Json, names: Collection[str]) -> bool:
    """`names` are its anchors, and the ids of its documents."""
    if document := reference.partition("#")[0]:
        return any(name.endswith(document) for name in names)
    if reference in names or _resolve(reference, schema) is not None:
        return True
    # A path may also start from a nested document.
    return any(name != schema.get("$id") and not name.startswith("#") for name in names)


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
