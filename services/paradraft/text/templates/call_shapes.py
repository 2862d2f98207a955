"""The shapes in which templates want past tool calls."""

import re
from hashlib import sha256
from itertools import count, product
from typing import Literal, NamedTuple, get_args

from paradraft.core.files import Json
from paradraft.text.formats.values import write_json

# Mistral's templates demand nine characters, and Kimi's show a call's name only through its id.
Ids = Literal["given", "short", "named"]


class CallShape(NamedTuple):
    has_text_arguments: bool = False
    ids: Ids = "given"
    no_content: str | None = ""

    def apply(self, messages: list[Json]) -> list[Json]:
        shaped, ids, numbers = [], dict[str, str](), count()
        for message in map(dict, messages):
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._shape(call, next(numbers)) for call in calls]
                message["content"] = message["content"] or self.no_content
                pairs = zip(calls, message["tool_calls"], strict=True)
                ids |= {old["id"]: new["id"] for old, new in pairs}
            elif message["role"] == "tool" and self.ids != "given":
                given = message.get("tool_call_id", "")
                message["tool_call_id"] = ids.get(given) or _shorten(given)
            shaped.append(message)
        return shaped

    def _shape(self, call: Json, number: int) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.has_text_arguments and not isinstance(arguments, str):
            arguments = write_json(arguments)
        ids = {"short": _shorten(call["id"]), "named": f"functions.{name}:{number}"}
        function = {"name": name, "arguments": arguments}
        return call | {"id": ids.get(self.ids, call["id"]), "function": function}


SHAPES = [CallShape(*choice) for choice in product((False, True), get_args(Ids))]


def _shorten(given: str) -> str:
    return (
        given if re.fullmatch("[a-zA-Z0-9]{9}", given) else sha256(given.encode()).hexdigest()[:9]
    )
