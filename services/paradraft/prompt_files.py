"""Prompt files: JSON Lines, each line an object with OpenAI-style `messages`."""

import json
from pathlib import Path
from typing import Any

from paradraft.errors import UserError

Messages = list[dict[str, str]]

_ROLES = ("system", "user", "assistant")
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'


def read_prompts(path: Path, limit: int | None = None) -> list[Messages]:
    """The file's first `limit` prompts."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}).") from error

    prompts = []
    # Not splitlines(), which also splits at characters that JSON strings may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompts.append(_parse_messages(json.loads(line)))
        except ValueError as error:
            reason = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{path}, line {number}: {reason}. Each line should be like {_EXAMPLE}"
            ) from error
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts[:limit]


def _parse_messages(row: Any) -> Messages:
    messages = row.get("messages") if isinstance(row, dict) else None
    if not isinstance(messages, list) or not messages:
        raise ValueError("there is no list of messages")
    return [_parse_message(message) for message in messages]


def _parse_message(message: Any) -> dict[str, str]:
    match message:
        case {"role": str(role)} if role not in _ROLES:
            raise ValueError(f"the role {role!r} is none of {', '.join(_ROLES)}")
        case {"role": str(role), "content": str(content)}:
            (role + content).encode()  # refuses half of a surrogate pair
            return {"role": role, "content": content}
        case {"role": str(role), "content": list(parts)}:
            return _parse_message({"role": role, "content": "\n".join(map(_parse_part, parts))})
    raise ValueError("a message lacks a role or its text")


def _parse_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError("a message holds something other than text")
