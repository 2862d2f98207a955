"""One row of a prompt file, in any of its spellings, as the messages that a model should answer."""

from typing import Any

Messages = list[dict[str, str]]

PROMPT_KEYS = ("messages", "conversations", "prompt", "turns")  # the first that a row has counts

_ROLES = {
    **{role: role for role in ("system", "user", "assistant")},
    **{"developer": "system", "human": "user"},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


def parse_conversation(row: Any) -> Messages:
    """Raises ValueError with the cause."""
    fields = {"prompt": row} if isinstance(row, str) else _fold_keys(row)
    key = next((key for key in PROMPT_KEYS if fields.get(key)), None)
    if key is None:
        raise ValueError(f"there is no prompt. A row needs one of: {', '.join(PROMPT_KEYS)}")
    match fields[key]:
        case str(text) if key in ("prompt", "turns"):
            messages = [_message("user", text)]
        case [str(), _, *_] if key == "prompt":
            raise ValueError("prompt holds several texts. Give each a row of its own")
        case [str(first), *_] if key in ("prompt", "turns"):
            messages = [_message("user", first)]  # later turns reply to answers that we lack
        case list(items):
            messages = list(map(_parse_message, items))
        case _:
            raise ValueError(f"{key} is not a list of messages")

    while messages and messages[-1]["role"] == "assistant":  # the model gives its own answer
        messages.pop()
    if not messages:
        raise ValueError("every message is the assistant's")
    if key != "messages" and not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is blank")
    if key != "messages" and fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message("system", fields["system"]))
    return messages


def _fold_keys(row: Any) -> dict[str, Any]:
    return {key.strip().lower(): row[key] for key in row} if isinstance(row, dict) else {}


def _parse_message(message: Any) -> dict[str, str]:
    match _fold_keys(message):
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            return _message(role, content)
    raise ValueError("a message lacks a role or its text")


def _message(role: str, content: Any) -> dict[str, str]:
    if role.lower() not in _ROLES:
        raise ValueError(f"the role {role!r} is none of system, user, assistant")
    text = "\n".join(map(_parse_part, content)) if isinstance(content, list) else content
    if not isinstance(text, str):
        raise ValueError("a message lacks a role or its text")
    text.encode()  # refuses half of a surrogate pair
    return {"role": _ROLES[role.lower()], "content": text}


def _parse_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError("a message holds something other than text")
