"""Reads a text that is still arriving.

Each reading method is a generator that yields until it has seen enough, so a parser built on them
reads like one for a whole text, and cannot depend on how the text was cut.
"""

import json
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACES = " \t\r\n"


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        self.is_cut = False  # by a limit or a stop, and not by the model
        self.has_run_out = False  # something has looked beyond the end

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        self.has_run_out |= self.position == len(self.text)
        return self.text[self.position : self.position + 1]

    def skip_any(self, characters: str) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def read_up_to(self, characters: str) -> Reading[str]:
        start = self.position
        while (character := (yield from self.peek())) and character not in characters:
            self.position += 1
        return self.text[start : self.position]

    def skip_exactly(self, literal: str) -> Reading[bool]:
        """Passes all of it, or else stays where it is."""
        start = self.position
        for expected in literal:
            if (yield from self.peek()) != expected:
                self.position = start
                return False
            self.position += 1
        return True

    def skip(self, literal: str) -> Reading[bool]:
        """The same, with any spaces before it."""
        start = self.position
        yield from self.skip_any(SPACES)
        if not (is_there := (yield from self.skip_exactly(literal))):
            self.position = start
        return is_there

    def sees(self, literal: str) -> Reading[bool]:
        start = self.position
        is_there = yield from self.skip(literal)
        self.position = start
        return is_there

    def copy_until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Stops before the marker and the spaces that lead to it. False if the text ends first."""
        while (yield from self.peek()):
            if (yield from self.sees(marker)):
                return True
            yield from self.copy_one(sink)
        return False

    def copy_one(self, sink: Sink) -> Reading[None]:
        """A character, or a run of spaces."""
        start = self.position
        yield from self.skip_any(SPACES)
        self.position = max(self.position, start + 1)
        sink(self.text[start : self.position])

    def copy_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            sink(self.text[self.position :])
            self.position = len(self.text)

    def copy_object(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Up to the brace that closes a JSON object. False if a tag or the end comes first."""
        is_in_string = is_escaped = False
        while character := (yield from self.peek()):
            if character == "<" and not is_in_string and (yield from self._sees_closing_tag()):
                break
            is_raw = is_in_string and character < " " and not is_escaped  # models forget to escape
            sink(json.dumps(character)[1:-1] if is_raw else character)
            self.position += 1
            if is_escaped:
                is_escaped = False
            elif character == '"':
                is_in_string = not is_in_string
            elif is_in_string:
                is_escaped = character == "\\"
            elif character in "{}":
                depth += 1 if character == "{" else -1
                if not depth:
                    return True
        return False

    def _sees_closing_tag(self) -> Reading[bool]:
        """After a quote that lacks its backslash, any other `<` may be part of a string."""
        self.position += 1
        after = yield from self.peek()
        self.position -= 1
        return after in "/|｜"
