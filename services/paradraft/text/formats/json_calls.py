"""What formats share whose calls are JSON objects of a name and arguments."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pydantic_core import from_json

from paradraft.text.cursor import Cursor, Reading
from paradraft.text.lark import Lark, quote
from paradraft.text.message import Call, MessageWriter

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


def read_call(cursor: Cursor, message: MessageWriter) -> Reading[bool]:
    """If there is none, the cursor stays where it is."""
    start = cursor.position
    if name := (yield from _read_name(cursor, message.tool_names)):
        message.open_call(name)
        message.has_made_calls = yield from cursor.copy_object(message.add_arguments)
        yield from cursor.copy_object(lambda _: None, depth=1)
        return True
    cursor.position = start  # its keys may be in another order, which cannot be streamed
    if (yield from cursor.sees("{")):
        yield from cursor.copy_object(lambda _: None)
        if call := _parse_call(cursor.text[start : cursor.position], message.tool_names):
            message.open_call(call.name)
            message.add_arguments(call.arguments)
            message.has_made_calls = True
            return True
    cursor.position = start
    return False


def begins_call(text: str, names: Sequence[str]) -> bool:
    """JSON that has not begun to name a tool is more likely text."""
    heads = (f'{{"name":"{name}","{key}":' for name in names for key in _ARGUMENT_KEYS)
    return len(text) > len('{"name":"') and any(
        text.startswith(head) or head.startswith(text) for head in heads
    )


def call_rule(lark: Lark, arguments: Mapping[str, str], key: str) -> str:
    heads = {name: f'{{"name": {quote(name)}, "{key}": ' for name in arguments}
    bodies = (f'{quote(heads[name])} {rule} "}}"' for name, rule in arguments.items())
    return lark.rule("body", " | ".join(bodies))


def _read_name(cursor: Cursor, names: Sequence[str]) -> Reading[str | None]:
    """Passes a call's usual beginning, up to the brace of its arguments."""
    if not (yield from cursor.skip("{", '"name"', ":")):
        return None
    for name in names:
        for key in _ARGUMENT_KEYS:
            if (yield from cursor.skip(quote(name), ",", f'"{key}"', ":", "")):
                return name if (yield from cursor.peek()) == "{" else None
    return None


def _parse_call(text: str, names: Sequence[str]) -> Call | None:
    with suppress(ValueError):
        call = from_json(text, allow_inf_nan=False)
        arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), None) or {}
        if isinstance(arguments, str):
            arguments = from_json(arguments, allow_inf_nan=False)
        if call.get("name") in names and isinstance(arguments, dict):
            return Call(call["name"], json.dumps(arguments, ensure_ascii=False))
    return None
