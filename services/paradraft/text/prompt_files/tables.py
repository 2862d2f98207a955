"""Tables: CSV and its relatives, and Markdown."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from paradraft.text.prompt_files.conversations import CHAT_KEYS, PROMPT_KEYS, TASK_KEYS
from paradraft.text.prompt_files.rows import BadRowError, Row

MAX_TITLE_LINES = 10  # with the header below them
MAX_CELL_CHARACTERS = 2**27

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: ]+")
_LIST_IN_CELL = re.compile(r"\s*\[")
_MESSAGES_IN_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", re.IGNORECASE)
_SAY_WHICH = "Name the file .csv if it is a table, or save its prompts as JSON Lines"

_Cells = tuple[int, list[str]]  # after the line on which they begin


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class Table:
    """A text, read as one. `column` is where the user says that the prompts are."""

    def __init__(self, text: str, column: str | None, *, is_tsv: bool) -> None:
        self._lines, self._column, self._is_tsv = text.split("\n"), column, is_tsv
        self._keys = [column] if column else PROMPT_KEYS
        self._markdown_header = self._find_markdown_header()

    def is_evident(self) -> bool:
        """For a file that could also hold a prompt on each line."""
        if self._markdown_header or self._column:
            return True
        if not (header := self._find_header()):
            return False
        is_spaced, fits = self._is_spaced(header), self._find_fits(header)
        all_fit = bool(fits) and all(fits)
        if any(line.strip() for line in self._lines[: header.line - 1]):
            is_heading = header.names in ([key] for key in TASK_KEYS)
            if all_fit and not (is_spaced or is_heading):
                raise BadRowError(header.line, f"this may be a header under a title. {_SAY_WHICH}")
            return False
        num_words = max(len(name.split()) for name in header.names)
        if (num_words <= 2 and all_fit) or (not is_spaced and (num_words <= 2 or any(fits))):
            return True
        if any(fits) or num_words == 1:
            raise BadRowError(header.line, f"this may be a header or a prompt. {_SAY_WHICH}")
        return False

    def rows(self) -> Iterator[Row]:
        if not (header := self._find_header()):
            wanted = f"one of {', '.join(PROMPT_KEYS)}, or --prompt-column"
            wanted = repr(self._column) if self._column else wanted
            raise BadRowError(1, f"a table needs a header that names {wanted}")
        names, cut = header.names, self._cut_markdown if self._markdown_header else self._cut
        last = max(index for index, name in enumerate(names) if name in self._keys)
        for line, cells in cut(header):
            try:
                # An empty extra cell is a stray delimiter, unless the prompt ran into a column.
                if len(cells) > len(names) and any(cells[last + 1 :]):
                    reason = f"it has more cells than the header. Quote a {header.delimiter!r}"
                    raise BadRowError(line, reason)
                if (
                    any(cell.strip(_DELIMITERS) for cell in cells)
                    and [*map(str.lower, cells)] != names
                ):
                    pairs = zip(names, cells, strict=False)
                    yield Row(
                        line, {name: self._read_cell(name, cell, line) for name, cell in pairs}
                    )
            except BadRowError as error:
                yield Row(line, error)

    def _find_markdown_header(self) -> int | None:
        """The line above a rule, unless that lies in a prompt under another header."""
        for line, (content, below) in enumerate(pairwise(self._lines[: MAX_TITLE_LINES + 1]), 1):
            if "|" in content and _MARKDOWN_RULE.fullmatch(below.strip()):
                usual = self._find_usual_header()
                return None if usual and usual.line < line else line
        return None

    def _find_header(self) -> _Header | None:
        if line := self._markdown_header:
            names = [name.strip("*`").lower() for name in _markdown_cells(self._lines[line - 1])]
            return _Header(line, "|", names) if {*names} & {*self._keys} else None
        return self._find_usual_header()

    def _find_usual_header(self) -> _Header | None:
        # A title may well be "Question".
        for keys in [self._keys] if self._column else [CHAT_KEYS, TASK_KEYS]:
            for line, content in enumerate(self._lines[:MAX_TITLE_LINES], 1):
                for delimiter in _NO_DELIMITER + _DELIMITERS:
                    cells = (cell.strip().strip('"') for cell in content.split(delimiter))
                    if {cell.strip().lower() for cell in cells} & {*keys}:
                        row = next(
                            csv.reader([content], delimiter=delimiter, skipinitialspace=True)
                        )
                        return _Header(line, delimiter, [name.strip().lower() for name in row])
        return None

    def _find_fits(self, header: _Header) -> list[bool]:
        """For each row, whether it has the header's number of cells."""
        fits = []
        try:
            for _, cells in self._cut(header):
                fits += [len(cells) == len(header.names)] if any(cells) else []
        except BadRowError:
            fits.append(False)
        return fits

    def _cut(self, header: _Header) -> Iterator[_Cells]:
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        lines, start = self._lines, header.line
        while start < len(lines):
            rest = (lines[index] + "\n" for index in range(start, len(lines)))
            reader = csv.reader(
                rest, delimiter=header.delimiter, strict=True, skipinitialspace=True
            )
            try:
                cells, end = next(reader), start + reader.line_num
            except csv.Error as error:  # a cell may only begin with a quotation, as it was typed
                cells, end = lines[start].split(header.delimiter), start + 1
                if len(cells) != len(header.names) or any(cell.count('"') % 2 for cell in cells):
                    raise BadRowError(end, f"its quotes do not match ({error})") from error
            if end > start + 1 and self._may_be_rows(lines[start:end], header):
                raise BadRowError(
                    start + 1,
                    f"its quote ends on line {end}, so this is one row or {end - start}. "
                    "Quote every cell, doubling any quote inside it, or use JSON Lines",
                )
            yield start + 1, [cell.strip() for cell in cells]
            start = end

    def _may_be_rows(self, lines: Sequence[str], header: _Header) -> bool:
        """Whether a cell of several lines reads as well as rows, two of them with a stray quote."""
        text, delimiter, width = "\n".join(lines), header.delimiter, len(header.names)
        if '""' in text or f'"{delimiter}"' in text:  # a program wrote those
            return False
        if width == 1:  # any lines fit, so only a mark for inches, in a format typed by hand, tells
            return self._is_tsv and text[-2:-1].isdecimal()
        rows = [line.split(delimiter) for line in lines if line.strip()]
        fewest = 2 if delimiter == "\t" else width  # a tab is seldom text
        is_numbered = rows[0][0].strip().isdecimal()
        return all(
            fewest <= len(cells) <= width
            and cells[0][:1].strip()
            and cells[0].strip().isdecimal() == is_numbered
            and (self._is_spaced(header) or not cells[1].startswith(" "))
            for cells in rows
        )

    def _is_spaced(self, header: _Header) -> bool:
        """As a sentence is."""
        return header.delimiter + " " in self._lines[header.line - 1].strip()

    def _cut_markdown(self, header: _Header) -> Iterator[_Cells]:
        for line, content in enumerate(self._lines[header.line + 1 :], header.line + 2):
            if content.strip() and "|" not in content:
                raise BadRowError(line, "this is below the table, so it may be no prompt")
            if not (_MARKDOWN_RULE.fullmatch(content.strip()) and "--" in content):
                yield line, _markdown_cells(content)

    def _read_cell(self, name: str, cell: str, line: int) -> Any:
        is_list = name in ("messages", "conversations", "turns")
        start_of_list = _LIST_IN_CELL if is_list else _MESSAGES_IN_CELL
        if name not in self._keys or not start_of_list.match(cell):
            return cell
        try:
            return json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise BadRowError(line, f"its {name} cell is not JSON") from error


def _markdown_cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]
