"""Builds a chat's messages from a dialect that lists their parts one by one."""

from typing import Any

from pydantic_core import to_json

from paradraft.core.files import Json
from paradraft.text.conversation import ChatPrompt

_NOTICE = {"type": "text", "text": "[A part of this result is not text, so you cannot see it.]"}


class Transcript:
    def __init__(self, earlier: list[Json] | None = None) -> None:
        self.messages = earlier or []

    def add_text(self, role: str, text: str) -> None:
        last = self._last_of_assistant()
        if role == "assistant" and last and (not last["content"] or "tool_calls" in last):
            last["content"] += text
        else:
            self.messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        last = self._last_of_assistant()
        if last and not (last["content"] or "tool_calls" in last):
            last["reasoning"] = "\n".join(filter(None, [last.get("reasoning"), text]))
        elif text:
            self.messages.append({"role": "assistant", "content": "", "reasoning": text})

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        if not self._last_of_assistant():
            self.add_text("assistant", "")
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def as_prompt(self, **fields: Any) -> ChatPrompt:
        """Through JSON, so that it has the limits of a chat request."""
        return ChatPrompt.parse(to_json({"messages": self.messages, **fields}))

    def _last_of_assistant(self) -> Json | None:
        is_there = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1] if is_there else None


def with_text_only(result: Any) -> Any:
    """A refusal would end an agent's session, since the result stays in its history."""
    if not isinstance(result, list):
        return result
    return [_NOTICE if isinstance(part, dict) and "text" not in part else part for part in result]
