"""Cutting a file's text into rows, each with the line on which it begins."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from paradraft.prompt_files.conversations import PROMPT_KEYS

MAX_TITLE_LINES = 10  # above a table's header
MAX_CELL_CHARACTERS = 2**27

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text
_SPACE = re.compile(r"\s*")
_LIST_IN_CELL = re.compile(r"\s*\[")
_MESSAGES_IN_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    content: Any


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
            yield cursor.read_row()
        elif not cursor.take("]"):
            yield cursor.read_row()
            while cursor.take(","):
                yield cursor.read_row()
            if not cursor.take("]"):
                raise BadRowError(cursor.line, "not JSON (the list lacks a comma or its end)")


def starts_with_header(text: str) -> bool:
    """And not with a sentence that happens to have ", messages," in it."""
    header = _read_header(text.lstrip().partition("\n")[0])
    return header is not None and all(len(name.split()) <= 2 for name in header[1])


def table_rows(text: str) -> Iterator[Row]:
    num_above, (delimiter, names) = _find_header(text)
    body = "".join(text.split("\n", num_above)[num_above:])
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = num_above + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if _has_spilled(cells, names):
                raise BadRowError(line, f"it has more cells than the header. Quote a {delimiter!r}")
            if any(cell.strip(_DELIMITERS) for cell in cells) and [*map(str.lower, cells)] != names:
                yield Row(
                    line, {n: _read_cell(n, c, line) for n, c in zip(names, cells, strict=False)}
                )
            line = num_above + reader.line_num + 1
    except csv.Error as error:
        raise BadRowError(line, f"its quotes do not match ({error})") from error


def _has_spilled(cells: list[str], names: list[str]) -> bool:
    """An empty extra cell is a stray delimiter, unless the prompt may have run into a column."""
    if len(cells) <= len(names):
        return False
    last = max(index for index, name in enumerate(names) if name in PROMPT_KEYS)
    return any(cells[last + 1 :])


def _find_header(text: str) -> tuple[int, tuple[str, list[str]]]:
    """Its line, and what `_read_header` makes of it."""
    for line, content in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
        if header := _read_header(content):
            return line, header
    raise BadRowError(1, f"a table needs a header that names one of: {', '.join(PROMPT_KEYS)}")


def _read_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns' names, if a prompt's is among them."""
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        names = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
        if set(names) & set(PROMPT_KEYS):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return delimiter, [cell.strip().lower() for cell in cells]
    return None


def _read_cell(name: str, cell: str, line: int) -> Any:
    start_of_list = _MESSAGES_IN_CELL if name == "prompt" else _LIST_IN_CELL
    if name not in PROMPT_KEYS or not start_of_list.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise BadRowError(line, f"its {name} cell is not JSON") from error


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

    def _move_to(self, offset: int) -> None:
        """And past any space."""
        space = _SPACE.match(self._text, offset)
        assert space is not None
        self.line += self._text.count("\n", self._offset, space.end())
        self._offset = space.end()
