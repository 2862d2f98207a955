"""What each API's streamed events say."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


class News(NamedTuple):
    text: str = ""  # or a piece of a call's arguments
    has_finished: bool = False
    num_tokens: int = 0
    error: Json | None = None


def _read_chat(event: Json, request: Json) -> News:
    """Of several choices only the last, which shares the first one's work."""
    num_tokens = (event.get("usage") or {}).get("completion_tokens", 0)
    match event:
        case {"choices": [{"index": index, "delta": delta} as choice]} if (
            index == request.get("n", 1) - 1
        ):
            arguments = [call["function"]["arguments"] for call in delta.get("tool_calls", ())]
            text = "".join([delta.get("content") or "", *arguments])
            return News(text, bool(choice["finish_reason"]), num_tokens)
    return News(num_tokens=num_tokens, error=event.get("error"))


def _read_responses(event: Json, request: Json) -> News:
    match event:
        case {"delta": text}:
            return News(text)
        case {"type": "response.completed" | "response.incomplete", "response": {"usage": usage}}:
            return News("", True, usage["output_tokens"])
    return News(error=event if event["type"] in ("error", "response.failed") else None)


def _read_messages(event: Json, request: Json) -> News:
    match event:
        case {"delta": {"text": text} | {"partial_json": text}}:
            return News(text)
        case {"type": "message_delta", "usage": usage}:
            return News("", True, usage["output_tokens"])
    return News(error=event.get("error"))


READERS: dict[str, Callable[[Json, Json], News]] = {
    CHAT: _read_chat,
    RESPONSES: _read_responses,
    MESSAGES: _read_messages,
}
