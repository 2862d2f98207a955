"""Prompt files: JSON Lines, JSON, tables and plain text. See docs/reference/prompt-files.md."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from paradraft.core.errors import UserError
from paradraft.text.prompt_files import rows
from paradraft.text.prompt_files.conversations import Chat, parse_chat
from paradraft.text.prompt_files.rows import BadRowError, Row
from paradraft.text.prompt_files.tables import Table

__all__ = ["Chat", "parse_row", "read_numbered_prompts", "read_prompts", "read_rows"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


def read_prompts(path: Path, limit: int | None = None, column: str | None = None) -> list[Chat]:
    """The file's first `limit` prompts. The others are checked too."""
    return [chat for _, chat in read_numbered_prompts(path, column)[:limit]]


def read_numbered_prompts(path: Path, column: str | None = None) -> list[tuple[int, Chat]]:
    """Each prompt, after the line on which it begins."""
    prompts = []
    for row in read_rows(path, column):
        try:
            prompts.append((row.line, parse_row(row, column)))
        except BadRowError as error:
            raise UserError(f"{path}, line {error.line}: {error}.") from error
    return prompts


def read_rows(path: Path, column: str | None = None) -> list[Row]:
    try:
        found = list(_split(_decode(path.read_bytes()), path.suffix.lower(), _fold(column)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except BadRowError as error:
        raise UserError(f"{path}, line {error.line}: {error}.") from error
    if not found:
        raise UserError(f"{path} holds no prompts.")
    return found


def parse_row(row: Row, column: str | None) -> Chat:
    if isinstance(row.content, BadRowError):
        raise row.content
    try:
        return parse_chat(row.content, _fold(column))
    except (ValueError, RecursionError) as error:
        raise BadRowError(row.line, str(error)) from error


def _fold(column: str | None) -> str | None:
    return column and column.strip().lower()


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise BadRowError(line, "this is not UTF-8 text. Save the file as UTF-8") from error
    # Files that were joined end to end have a byte-order mark in the middle.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if "\0" in text:
        raise BadRowError(text.partition("\0")[0].count("\n") + 1, "this is not a text file")
    return text


def _split(text: str, suffix: str, column: str | None) -> Iterable[Row]:
    if not text.strip():
        return []
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        return rows.json_rows(text)
    table = Table(text, column, is_tsv=suffix == ".tsv")
    return table.rows() if suffix in _TABLE_SUFFIXES or table.is_evident() else rows.text_rows(text)
