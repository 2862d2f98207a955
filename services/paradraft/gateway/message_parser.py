"""Splits an assistant's text into reasoning, content and tool calls, as it arrives."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json

from paradraft.gateway.cursor import SPACES, Cursor, Reading
from paradraft.gateway.tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


@dataclass
class Call:
    name: str = ""  # only in the delta that opens the call
    arguments: str = ""


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)  # by their number in the message

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, later: "Delta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        for number, call in later.calls.items():
            self.calls.setdefault(number, Call(call.name)).arguments += call.arguments


class OutputFormat(NamedTuple):
    """What to look for. By default, nothing: all text is content."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the reasoning
    tool_format: ToolFormat | None = None
    tool_names: Sequence[str] = ()
    may_call_several: bool = True
    must_call: bool = False  # so there is no content

    @property
    def markers(self) -> list[str]:
        thinking = [THINK, END_THINK] if self.may_think or self.is_thinking else []
        calling = [self.tool_format.opening, self.tool_format.closing] if self.tool_format else []
        return thinking + calling


class MessageParser:
    """What looks like a call but is not one, or names no known tool, stays content."""

    def __init__(self, expected: OutputFormat) -> None:
        self._num_calls, self._has_opening = 0, False
        self.has_made_calls = False  # and the last one is whole
        self.is_done = False  # before the text has ended, that means its one call is complete
        self._expected = expected
        self._cursor = Cursor()
        self._delta = Delta()
        self._reading = self._read_message()

    def push(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def end(self, text: str, *, is_cut: bool = False) -> None:
        """Markup that a limit or a stop has cut in two is left out, as half a character is."""
        self.push(text)
        certain = self.take()
        self._cursor.has_ended = True
        self.push("")
        held = self.take()
        if is_cut and self._begins_markup(held.reasoning + held.content):
            held = Delta(calls=held.calls)
        certain.extend(held)
        self._delta = certain

    def take(self) -> Delta:
        """What has become certain since it was last asked."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _begins_markup(self, text: str) -> bool:
        """A lone `<`, or JSON that has not begun to name a tool, is more likely text."""
        text, expected = "".join(text.split()), self._expected
        if self._num_calls or self._has_opening:
            return bool(text)
        tags = [tag for tag in expected.markers if tag and len(text) > 1]
        heads = [
            f'{{"name":"{name}","{key}":'
            for name in expected.tool_names
            for key in _ARGUMENT_KEYS
            if len(text) > len('{"name":"')
        ]
        return any(text.startswith(one) or one.startswith(text) for one in tags + heads)

    def _read_message(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if expected.is_thinking or (expected.may_think and (yield from cursor.skip(THINK))):
            yield from cursor.skip_any("\n")
            yield from cursor.copy_until(END_THINK, self._add_reasoning)
            yield from cursor.skip(END_THINK)
            yield from cursor.skip_any("\n")
        if tool_format := expected.tool_format:
            read = self._read_tagged_calls if tool_format.closing else self._read_bare_calls
            yield from read(tool_format)
        if self._may_go_on:
            yield from cursor.copy_rest(self._add_content)
        self.is_done = True

    @property
    def _may_go_on(self) -> bool:
        return self._expected.may_call_several or not self._num_calls

    def _read_tagged_calls(self, tags: ToolFormat) -> Reading[None]:
        cursor = self._cursor
        while self._may_go_on and (yield from cursor.copy_until(tags.opening, self._add_content)):
            start = cursor.position
            yield from cursor.skip(tags.opening)
            if not (yield from self._read_call()):
                self._add_content(cursor.text[start : cursor.position])
            elif self._may_go_on:
                yield from cursor.skip(tags.closing)
                yield from cursor.skip_any(SPACES)

    def _read_bare_calls(self, tags: ToolFormat) -> Reading[None]:
        """Without a closing tag, only the start of a message can tell calls from other JSON."""
        self._has_opening = yield from self._cursor.skip(tags.opening)
        while (yield from self._read_call()) and self._may_go_on:
            yield from self._cursor.skip_any(SPACES + ";,")

    def _read_call(self) -> Reading[bool]:
        """If there is none, the cursor stays where it is."""
        cursor, start = self._cursor, self._cursor.position
        if name := (yield from self._read_name()):
            self._open_call(name)
            self.has_made_calls = yield from cursor.copy_object(self._add_arguments)
            yield from cursor.copy_object(lambda _: None, depth=1)
            return True

        cursor.position = start  # its keys may be in another order, which cannot be streamed
        if (yield from cursor.sees("{")):
            yield from cursor.copy_object(lambda _: None)
            if call := self._parse_call(cursor.text[start : cursor.position]):
                self._open_call(call.name)
                self._add_arguments(call.arguments)
                self.has_made_calls = True
                return True
        cursor.position = start
        return False

    def _read_name(self) -> Reading[str | None]:
        """Passes a call's usual beginning, up to the brace of its arguments."""
        cursor = self._cursor
        if not (yield from cursor.skip("{", '"name"', ":")):
            return None
        for name in self._expected.tool_names:
            for key in _ARGUMENT_KEYS:
                quoted = json.dumps(name, ensure_ascii=False)
                if (yield from cursor.skip(quoted, ",", f'"{key}"', ":", "")):
                    return name if (yield from cursor.peek()) == "{" else None
        return None

    def _parse_call(self, text: str) -> Call | None:
        with suppress(ValueError):
            call = from_json(text, allow_inf_nan=False)
            arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), None) or {}
            if isinstance(arguments, str):
                arguments = from_json(arguments, allow_inf_nan=False)
            if call.get("name") in self._expected.tool_names and isinstance(arguments, dict):
                return Call(call["name"], json.dumps(arguments, ensure_ascii=False))
        return None

    def _open_call(self, name: str) -> None:
        self._delta.calls[self._num_calls] = Call(name)
        self._num_calls += 1

    def _add_arguments(self, text: str) -> None:
        self._delta.calls.setdefault(self._num_calls - 1, Call()).arguments += text

    def _add_content(self, text: str) -> None:
        if not self._expected.must_call:
            self._delta.content += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text
