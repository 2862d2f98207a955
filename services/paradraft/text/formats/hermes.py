"""Hermes' and Qwen's calls: JSON between two tags, anywhere in a message."""

import json
from collections.abc import Mapping
from typing import Any

from paradraft.text.chat_template import ChatTemplate, Messages
from paradraft.text.cursor import SPACES, Cursor, Reading
from paradraft.text.formats import json_calls
from paradraft.text.formats.spelling import spell_out_calls
from paradraft.text.lark import Lark
from paradraft.text.message import MessageWriter

OPENING, CLOSING = "<tool_call>", "</tool_call>"


class Hermes:
    markers: tuple[str, ...] = (OPENING, CLOSING)
    begins_call = staticmethod(json_calls.begins_call)

    def matches(self, template: ChatTemplate) -> bool:
        return OPENING in template.source and "<function=" not in template.source

    def prepare(self, messages: Messages, template: ChatTemplate) -> Messages:
        """SmolLM3's template lists tools, but would drop the calls that were made."""
        return messages if "tool_calls" in template.source else spell_out_calls(messages, self)

    def write(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{OPENING}\n{call}\n{CLOSING}"

    def read(self, cursor: Cursor, message: MessageWriter) -> Reading[None]:
        while message.may_go_on and (yield from cursor.copy_until(OPENING, message.add_content)):
            start = cursor.position
            yield from cursor.skip(OPENING)
            if not (yield from json_calls.read_call(cursor, message)):
                message.add_content(cursor.text[start : cursor.position])
            elif message.may_go_on:
                yield from cursor.skip(CLOSING)
                yield from cursor.skip_any(SPACES)

    def ends_in_a_call(self, text: str) -> bool:
        return OPENING in text.rpartition(CLOSING)[2]

    def grammar(
        self, lark: Lark, arguments: Mapping[str, str], *, several: bool, or_text: bool
    ) -> str:
        body = json_calls.call_rule(lark, arguments, "arguments")
        opened = lark.rule("opened_call", f'"\\n" {body} "\\n" {lark.marker(CLOSING)}')
        if or_text:
            head = lark.text_through("head", OPENING)
            return f"({head} {opened})* {lark.text_without('tail', OPENING)}"
        call = f"{lark.marker(OPENING)} {opened}"
        return f'{call} ("\\n" {call})*' if several else call
