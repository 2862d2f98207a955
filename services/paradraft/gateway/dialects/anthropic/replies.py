"""A job's deltas as Anthropic's message and its events."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects.base import Event
from paradraft.gateway.dialects.blocks import Block, BlockReply
from paradraft.text.formats.values import read_json, write_json
from paradraft.text.planning import JobPlan

_ERRORS = {
    **{401: "authentication_error", 403: "permission_error", 404: "not_found_error"},
    **{413: "request_too_large", 500: "api_error", 503: "overloaded_error"},
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def describe_error(error: ApiError) -> Json:
    """Claude Code shortens its history when it reads these words."""
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}


class MessageReply(BlockReply):
    def __init__(self, model_name: str, plan: JobPlan, request_id: str) -> None:
        super().__init__(plan)
        self._common = {"id": request_id, "type": "message", "role": "assistant"}
        self._common["model"] = model_name

    def describe(self) -> Json:
        content = list(map(_describe_block, self.blocks))
        return {**self._common, "content": content, **self._ending(), **self._totals()}

    def opening(self) -> list[Event]:
        return [_event("message_start", message=self.describe())]

    def open(self, block: Block) -> Iterator[Event]:
        empty = _describe_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield _event("content_block_start", index=block.index, content_block=empty)

    def grow(self, block: Block, text: str) -> Iterator[Event]:
        kind, field = _DELTAS[block.kind]
        yield _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def close(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.key}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def heartbeat(self) -> Event:
        return _event("ping")

    def closing(self, error: ApiError | None) -> list[Event]:
        if error:
            return [Event(describe_error(error), "error")]
        ending = _event("message_delta", delta=self._ending(), **self._totals())
        return [ending, _event("message_stop")]

    def _ending(self) -> Json:
        if self.last and self.last.stop_string and self.last.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_string}
        reason = self.last and _STOP_REASONS[str(self.last.finish_reason)]
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self) -> Json:
        num_cached = self.prompt.num_cached_tokens
        usage = {
            "input_tokens": len(self.prompt.request.prompt) - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.num_tokens,
        }
        return {"usage": usage, **self.metrics()}


def _describe_block(block: Block) -> Json:
    if block.kind == "reasoning":  # clients expect a signature, and nothing checks it
        return {"type": "thinking", "thinking": block.text, "signature": block.key}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = _read_arguments(block)
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments}


def _read_arguments(block: Block) -> Json:
    """They must be an object. Read in part, a whole call would pass for a shorter one."""
    with suppress(ValueError):
        return read_json(write_json(from_json(block.text, allow_partial=not block.is_whole)))
    return {"invalid_json": block.text} if block.text else {}


def _event(kind: str, **fields: Any) -> Event:
    return Event({"type": kind, **fields}, kind)
