"""Splits an assistant's text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Mapping
from typing import NamedTuple

from paradraft.core.files import Json
from paradraft.text.cursor import SPACES, Cursor, Reading
from paradraft.text.formats import markup
from paradraft.text.formats.call_reader import CallReader
from paradraft.text.formats.layouts import THINK_TAGS, Layout
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.message import Delta, MessageWriter


class OutputFormat(NamedTuple):
    """What to look for. By default, nothing: all text is content."""

    layout: Layout = THINK_TAGS
    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the reasoning
    prefilled: str = ""  # other markup that the prompt has written
    tool_format: ToolFormat | None = None
    parameters: Mapping[str, Json] = {}  # of each tool that may be called
    may_call_several: bool = True
    must_call: bool = False

    @property
    def after_reasoning(self) -> "OutputFormat":
        return self._replace(may_think=False, is_thinking=False)

    @property
    def tags(self) -> list[str]:
        """Of the layout."""
        thinks, layout = self.may_think or self.is_thinking, self.layout
        return [*((layout.think, layout.end_think) if thinks else ()), *layout.frames]

    @property
    def markup(self) -> str:
        """Its special tokens are kept, so that the parser sees them."""
        return "\n".join([*self.tags, self.tool_format.markup if self.tool_format else ""])


class MessageParser:
    """What looks like a call but is not one, or names no known tool, stays content."""

    def __init__(self, expected: OutputFormat) -> None:
        form = expected.tool_format
        several = expected.may_call_several and not (form and form.separator is None)
        self.is_done = False  # before the text has ended, that means its one call is complete
        self.message = MessageWriter(expected.parameters, several, expected.must_call)
        self._expected = expected
        self._cursor = Cursor()
        self._calls = CallReader(form, self._cursor, self.message) if form else None
        self._reading = self._read_message()
        self.push(expected.prefilled)

    def push(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def end(self, text: str, *, is_cut: bool = False) -> None:
        """Markup that a limit or a stop has cut in two is left out, as half a character is."""
        self.push(text)
        certain = self.take()
        self._cursor.has_ended, self._cursor.is_cut = True, is_cut
        self.push("")
        held = self.take()
        if is_cut and self._begins_markup(markup.squeeze(held.reasoning + held.content)):
            held = Delta(calls=held.calls)
        certain.extend(held)
        self.message.delta = certain

    def take(self) -> Delta:
        """What has become certain since it was last asked."""
        delta, self.message.delta = self.message.delta, Delta()
        return delta

    def _begins_markup(self, held: str) -> bool:
        """A lone `<`, or JSON that has not begun to name a tool, is more likely text."""
        expected, form = self._expected, self._expected.tool_format
        if self.message.num_calls or (expected.prefilled and held.startswith(expected.prefilled)):
            return True
        if len(held) <= len("<" if held.startswith(("<", "[")) else '{"name":"'):
            return False
        starts = [*form.starts, form.trigger] if form else []
        named = (markup.fill(start, name=name) for start in starts for name in expected.parameters)
        known = map(markup.squeeze, filter(None, [*expected.tags, *named]))
        return any(held.startswith(one) or one.startswith(held) for one in known)

    def _read_message(self) -> Reading[None]:
        cursor, expected, message = self._cursor, self._expected, self.message
        layout, form = expected.layout, expected.tool_format
        if expected.is_thinking or (expected.may_think and (yield from cursor.skip(layout.think))):
            yield from self._read_reasoning()
        if expected != expected.after_reasoning and (yield from cursor.skip(layout.end_think)):
            yield from cursor.skip_any("\n")  # some models close what is not open
        if self._calls and form and not form.trigger:
            yield from self._calls.read()
        starts = [*layout.frames, *(form.starts if form and form.trigger else ())]
        initials = {start[0] for start in starts}
        while initials and message.may_go_on and (yield from cursor.peek()):
            start = cursor.position
            yield from cursor.skip_any(SPACES)
            if (yield from cursor.peek()) not in initials or not (yield from self._read_markup()):
                cursor.position = start
                yield from cursor.copy_one(message.add_content)
        if message.may_go_on:
            yield from cursor.copy_rest(message.add_content)
        self.is_done = True

    def _read_markup(self) -> Reading[bool]:
        cursor, layout = self._cursor, self._expected.layout
        if self._calls and (yield from self._calls.read()):
            return True
        for frame in layout.frames:
            if (yield from cursor.skip_exactly(frame)):
                return True
        if thinks := layout.next_part and (yield from cursor.skip_exactly(layout.think)):
            yield from self._read_reasoning()
        return bool(thinks)

    def _read_reasoning(self) -> Reading[None]:
        cursor, message, end = self._cursor, self.message, self._expected.layout.end_think
        message.is_thinking = True
        yield from cursor.skip_any("\n")
        yield from cursor.copy_until(end, message.add_reasoning)
        yield from cursor.skip(end)
        message.is_thinking = False
        yield from cursor.skip_any("\n")
