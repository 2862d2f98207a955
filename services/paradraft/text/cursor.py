"""Reads a text that is still arriving.

Each reading method is a generator that yields until it has seen enough, so a parser built on them
reads like one for a whole text, and cannot depend on how the text was cut.
"""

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

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip_any(self, characters: str) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def skip(self, *literals: str) -> Reading[bool]:
        """Passes them all, each with any spaces before it, or else stays where it is."""
        start = self.position
        for literal in literals:
            yield from self.skip_any(SPACES)
            for expected in literal:
                if (yield from self.peek()) != expected:
                    self.position = start
                    return False
                self.position += 1
        return True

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
            start = self.position
            yield from self.skip_any(SPACES)
            self.position = max(self.position, start + 1)
            sink(self.text[start : self.position])
        return False

    def copy_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            sink(self.text[self.position :])
            self.position = len(self.text)

    def copy_object(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Up to the brace that closes a JSON object. False if a tag or the end comes first."""
        is_in_string = is_escaped = False
        while (character := (yield from self.peek())) and (is_in_string or character != "<"):
            sink(character)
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
