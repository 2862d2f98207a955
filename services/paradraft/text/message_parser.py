"""Splits an assistant's text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Sequence
from typing import NamedTuple

from paradraft.text.cursor import Cursor, Reading
from paradraft.text.formats import think
from paradraft.text.formats.base import ToolFormat
from paradraft.text.message import Delta, MessageWriter


class OutputFormat(NamedTuple):
    """What to look for. By default, nothing: all text is content."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the reasoning
    tool_format: ToolFormat | None = None
    tool_names: Sequence[str] = ()
    may_call_several: bool = True
    must_call: bool = False

    @property
    def markers(self) -> list[str]:
        thinking = think.MARKERS if self.may_think or self.is_thinking else ()
        return [*thinking, *(self.tool_format.markers if self.tool_format else ())]


class MessageParser:
    """What looks like a call but is not one, or names no known tool, stays content."""

    def __init__(self, expected: OutputFormat) -> None:
        self.is_done = False  # before the text has ended, that means its one call is complete
        self.message = MessageWriter(
            expected.tool_names, expected.may_call_several, expected.must_call
        )
        self._expected = expected
        self._cursor = Cursor()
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
        self.message.delta = certain

    def take(self) -> Delta:
        """What has become certain since it was last asked."""
        delta, self.message.delta = self.message.delta, Delta()
        return delta

    def _begins_markup(self, text: str) -> bool:
        """A lone `<` is more likely text."""
        text, expected = "".join(text.split()), self._expected
        if self.message.has_begun_calls:
            return bool(text)
        tags = expected.markers if len(text) > 1 else ()
        return any(text.startswith(tag) or tag.startswith(text) for tag in tags) or bool(
            expected.tool_format and expected.tool_format.begins_call(text, expected.tool_names)
        )

    def _read_message(self) -> Reading[None]:
        cursor, expected, message = self._cursor, self._expected, self.message
        if expected.is_thinking or expected.may_think:
            yield from think.read(cursor, message, is_open=expected.is_thinking)
        if expected.tool_format:
            yield from expected.tool_format.read(cursor, message)
        if message.may_go_on:
            yield from cursor.copy_rest(message.add_content)
        self.is_done = True
