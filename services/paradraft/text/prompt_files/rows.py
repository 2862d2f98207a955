"""Cutting a file's text into rows, each with the line on which it begins."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_SPACE = re.compile(r"\s*")
_NEXT_ROW = re.compile(r'\n(?=[^\s\]}"]|"(?:[^"\\\n]|\\.)*+"(?! *:))')


class Row(NamedTuple):
    line: int
    content: Any  # or a BadRowError, if the rows after it can still be told apart


class BadRowError(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def text_rows(text: str) -> Iterator[Row]:
    # Not splitlines(), which also splits at characters that a prompt may hold.
    return (Row(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def json_rows(text: str) -> Iterator[Row]:
    """The values of JSON Lines, or the items of a list, on however many lines each."""
    cursor = _JsonCursor(text)
    while not cursor.is_at_end:
        if not cursor.take("["):
            try:
                yield cursor.read_row()
            except BadRowError as error:
                yield Row(error.line, error)
                cursor.skip_row()
        elif not cursor.take("]"):
            yield cursor.read_row()
            while cursor.take(","):
                yield cursor.read_row()
            if not cursor.take("]"):
                raise BadRowError(cursor.line, "not JSON (the list lacks a comma or its end)")


class _JsonCursor:
    def __init__(self, text: str) -> None:
        self.line = 1
        self._text = text
        self._offset = 0
        self._decoder = json.JSONDecoder()
        self._move_to(0)

    @property
    def is_at_end(self) -> bool:
        return self._offset == len(self._text)

    def take(self, symbol: str) -> bool:
        if is_next := self._text.startswith(symbol, self._offset):
            self._move_to(self._offset + 1)
        return is_next

    def read_row(self) -> Row:
        try:
            content, end = self._decoder.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            place = "" if error.lineno == self.line else f", at line {error.lineno}"
            raise BadRowError(self.line, f"not JSON ({error.msg}{place})") from error
        except (ValueError, RecursionError) as error:
            raise BadRowError(self.line, f"not JSON ({error})") from error
        row = Row(self.line, content)
        self._move_to(end)
        return row

    def skip_row(self) -> None:
        """With the lines that go on from it, which are indented, close it or hold a key."""
        found = _NEXT_ROW.search(self._text, self._offset)
        self._move_to(found.end() if found else len(self._text))

    def _move_to(self, offset: int) -> None:
        """And past any space."""
        space = _SPACE.match(self._text, offset)
        assert space is not None
        self.line += self._text.count("\n", self._offset, space.end())
        self._offset = space.end()
