"""Llama 3's calls: bare JSON, which only the start of a message can tell from other JSON."""

import json
from collections.abc import Mapping
from typing import Any

from paradraft.text.chat_template import ChatTemplate, Messages
from paradraft.text.cursor import SPACES, Cursor, Reading
from paradraft.text.formats import json_calls
from paradraft.text.lark import Lark
from paradraft.text.message import MessageWriter

OPENING = "<|python_tag|>"  # optional


class Llama:
    markers: tuple[str, ...] = (OPENING,)
    begins_call = staticmethod(json_calls.begins_call)

    def matches(self, template: ChatTemplate) -> bool:
        return "ipython" in template.source  # its name for the role of a tool

    def prepare(self, messages: Messages, template: ChatTemplate) -> Messages:
        """One call a message, which is all that its templates take."""
        split: list[Mapping[str, Any]] = []
        for message in messages:
            if calls := message.get("tool_calls"):
                split += [{**message, "tool_calls": [call]} for call in calls]
            else:
                split.append(message)
        return split

    def write(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    def read(self, cursor: Cursor, message: MessageWriter) -> Reading[None]:
        message.has_begun_calls = yield from cursor.skip(OPENING)
        while (yield from json_calls.read_call(cursor, message)) and message.may_go_on:
            yield from cursor.skip_any(SPACES + ";,")

    def ends_in_a_call(self, text: str) -> bool:
        return False

    def grammar(
        self, lark: Lark, arguments: Mapping[str, str], *, several: bool, or_text: bool
    ) -> str:
        body = json_calls.call_rule(lark, arguments, "parameters")
        calls = f"{lark.marker(OPENING)}? {body}" + (f' ("; " {body})*' if several else "")
        return rf"{calls} | /\s*[^\s{{<](?s:.*)/" if or_text else calls
