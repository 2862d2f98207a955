"""The rules for one function's arguments. llguidance reads a schema only where they are JSON."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.text.formats.arguments import Arguments, QuotedValues, TaggedPairs
from paradraft.text.formats.values import list_choices, list_ways, write_json
from paradraft.text.grammars.lark import Lark, json_rule
from paradraft.text.json_schemas import detach, list_alternatives
from paradraft.text.structure import MAX_SCHEMA_DEPTH

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]*/"
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    **{"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"},
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_UNENFORCEABLE = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "format", "contains", "prefixItems"),
    *("uniqueItems", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas"),
)


def arguments_rule(lark: Lark, style: Arguments, parameters: Json, *, is_strict: bool) -> str:
    if isinstance(style, TaggedPairs):
        return _Tagged(lark, parameters, is_strict, style).arguments()
    if isinstance(style, QuotedValues):
        return _Quoted(lark, parameters, is_strict, style).value(parameters)
    return lark.rule(json_rule(parameters, is_strict=is_strict))


class _Member(NamedTuple):
    rule: str
    is_required: bool


class _Rules:
    separator = ""

    def __init__(self, lark: Lark, parameters: Json, is_strict: bool) -> None:
        self.lark, self.parameters, self.is_strict = lark, parameters, is_strict

    def pair(self, key: str, schema: Any) -> str:
        """`key` is a rule."""
        raise NotImplementedError

    def order(self, keys: list[str]) -> list[str]:
        return keys

    def members(self, schema: Json) -> str:
        """Where properties are listed, no others may be added."""
        self.check(schema)
        named, listed, others = map(schema.get, ("properties", "required", "additionalProperties"))
        required = dict.fromkeys(map(str, listed), others) if isinstance(listed, list) else {}
        schemas = named if isinstance(named, dict) else {}
        schemas = schemas | {key: others for key in required if key not in schemas}
        if members := [
            _Member(self.pair(self.lark.literal(key), schemas[key]), key in required)
            for key in self.order([key for key in schemas if schemas[key] is not False])
        ]:
            return self._some_of(members) + "?" * (not required)
        if others is False:
            return ""
        pair = self.pair(_ANY_KEY, others)
        return f"({pair} ({self.separator} {pair})*)?"

    def text(self, schema: Json) -> str:
        known = _FORMATS.get(str(schema.get("format")))
        self.check(schema | {"format": None} if known else schema)
        limits = ["ANY", f"/{known}/"] if known else ["ANY"]
        least, most = schema.get("minLength"), schema.get("maxLength")
        if isinstance(least, int) or isinstance(most, int):
            limits.append(f"/(?s:.{_repeat(least, most)})/")
        if isinstance(pattern := schema.get("pattern"), str):
            is_closed = pattern.endswith("$") and not pattern.endswith("\\$")
            inner = regex_to_lark(pattern.removeprefix("^")[: -1 if is_closed else None], "dw")
            limits.append(f"{'ANY' * (pattern[:1] != '^')} /(?:{inner})/ {'ANY' * (not is_closed)}")
        return " & ".join(f"({limit})" for limit in limits)

    def as_json(self, schema: Json) -> str:
        return self.lark.rule(json_rule(detach(schema, self.parameters), is_strict=self.is_strict))

    def check(self, schema: Json) -> None:
        if self.is_strict and (found := [key for key in _UNENFORCEABLE if schema.get(key)]):
            raise UserError(
                f"A strict tool has '{found[0]}', which cannot be enforced in this model's format "
                "of calls. Drop that, or 'strict'.",
                param="tools",
            )

    def _some_of(self, members: Sequence[_Member]) -> str:
        """At least one, in their order. By halves, so that the rules are neither many nor deep."""
        if len(members) == 1:
            return members[0].rule
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = map(self._some_of, halves)
        needs_first, needs_second = (any(one.is_required for one in half) for half in halves)
        both = f"{first} ({self.separator} {second}){'?' * (not needs_second)}"
        return self.lark.either([both] if needs_first else [both, second])


class _Tagged(_Rules):
    def __init__(self, lark: Lark, parameters: Json, is_strict: bool, style: TaggedPairs) -> None:
        super().__init__(lark, parameters, is_strict)
        self._style = style
        self._pairs: dict[str, str] = {}  # which each of the arguments' ways may repeat

    def arguments(self) -> str:
        ways = list_ways(self.parameters)
        return self.lark.either(self.members(one) or '""' for one in ways)

    def pair(self, key: str, schema: Any) -> str:
        if (known := json.dumps([key, schema])) not in self._pairs:
            self._pairs[known] = self._write_pair(key, schema)
        return self._pairs[known]

    def _write_pair(self, key: str, schema: Any) -> str:
        literal, style = self.lark.literal, self._style
        values = []
        for one in list_alternatives(schema, self.parameters):
            choices, kind = list_choices(one), one.get("type")
            for value in choices:
                text = value if isinstance(value, str) else write_json(value)
                values.append(self._value(literal(text), is_text=isinstance(value, str)))
            if not choices and kind in ("string", None):
                through = self.lark.text_through(style.end_tag, self.text(one), style.padding)
                rest = literal(style.after_value.partition(style.end_tag)[2])
                values.append(f"{literal(style.after_key(is_text=True))} {through} {rest}")
            if not choices and kind != "string" and (kind or style.json_pair):
                values.append(self._value(self.as_json(one), is_text=False))
        return self.lark.rule(f"{literal(style.before_key)} {key} ({' | '.join(values)})")

    def _value(self, rule: str, *, is_text: bool) -> str:
        literal, style = self.lark.literal, self._style
        return f"{literal(style.after_key(is_text=is_text))} {rule} {literal(style.after_value)}"


class _Quoted(_Rules):
    separator = '","'

    def __init__(self, lark: Lark, parameters: Json, is_strict: bool, style: QuotedValues) -> None:
        super().__init__(lark, parameters, is_strict)
        self._style = style
        self._names: dict[str, str] = {}  # by schema, since one may contain itself
        self._prefix, self._depth = f"value_{len(lark.lines)}", 0

    def order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)

    def pair(self, key: str, schema: Any) -> str:
        return self.lark.rule(f'{key} ":" {self.value(schema)}')

    def value(self, schema: Any) -> str:
        if (known := json.dumps(schema)) not in self._names:
            if self._depth == MAX_SCHEMA_DEPTH:
                raise UserError(f"A tool's values nest deeper than {MAX_SCHEMA_DEPTH} levels.")
            self._names[known] = f"{self._prefix}_{len(self._names)}"
            self._depth += 1
            ways = [self._plain(one) for one in list_alternatives(schema, self.parameters)]
            self._depth -= 1
            self.lark.define(self._names[known], " | ".join(ways))
        return self._names[known]

    def _plain(self, schema: Json) -> str:
        lark, quote, kind = self.lark, self._style.quote, schema.get("type")
        if choices := list_choices(schema):
            return " | ".join(lark.literal(self._style.write(value)) for value in choices)
        if kind is None:
            return " | ".join(self._plain(schema | {"type": one}) for one in _ANY_TYPE)
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_through(quote, self.text(schema))}"
        if kind == "object":
            return f'"{{" {self.members(schema)} "}}"'
        return self._array(schema) if kind == "array" else self.as_json(schema)

    def _array(self, schema: Json) -> str:
        self.check(schema)
        item, limits = self.value(schema.get("items")), map(schema.get, ("minItems", "maxItems"))
        least, most = (limit - 1 if isinstance(limit, int) else None for limit in limits)
        if most is not None and most < 0:
            return '"[" "]"'
        items = f'({item} ("," {item}){_repeat(least, most)})'
        return f'"[" {item if most == 0 else items}{"?" * (least is None or least < 0)} "]"'


def _repeat(least: Any, most: Any) -> str:
    start = max(0, least) if isinstance(least, int) else 0
    return f"{{{start},{most if isinstance(most, int) else ''}}}"
