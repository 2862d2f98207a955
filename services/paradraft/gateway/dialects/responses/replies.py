"""A job's deltas as a response and its events."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import from_json, to_json

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects.base import Event
from paradraft.gateway.dialects.blocks import Block, BlockReply
from paradraft.gateway.dialects.responses.bodies import ResponseBody
from paradraft.gateway.dialects.responses.tools import CustomTool, HostedTool, list_offered
from paradraft.gateway.dialects.transcript import Transcript
from paradraft.text.completion import ChoiceDelta
from paradraft.text.planning import JobPlan

_ECHOED = {
    *("model", "instructions", "previous_response_id", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "text", "max_output_tokens", "metadata", "store", "user"),
}
# By an item's type: its events' name, and the field that they fill.
_STREAMS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}

Keep = Callable[[str, list[Json]], None]


class ResponseReply(BlockReply):
    def __init__(
        self,
        body: ResponseBody,
        transcript: Transcript,
        keep: Keep | None,
        plan: JobPlan,
        request_id: str,
    ) -> None:
        super().__init__(plan)
        self._transcript, self._keep, self._id = transcript, keep, request_id
        self._tools = {one.full_name: one for one in list_offered(body.tools)}
        self._numbers = count()
        sampling = self.prompt.request.sampling
        tools = [tool for tool in body.tools if not isinstance(tool, HostedTool)]
        echoed = body.model_dump(include=_ECHOED, by_alias=True) | {"tools": tools}
        self._common = {
            **{"id": request_id, "object": "response", "created_at": int(time.time())},
            **{"temperature": sampling.temperature, "top_p": sampling.top_p},
            **from_json(to_json(echoed, inf_nan_mode="null")),
        }

    def describe(self) -> Json:
        is_cut = self.last and self.last.finish_reason == "length"
        return self._common | {
            "status": "incomplete" if is_cut else "completed" if self.last else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._describe_item, self.blocks)) if self.last else [],
            "usage": self._count_tokens() if self.last else None,
            **self.metrics(),
        }

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        reply = super().whole(deltas)
        self._remember()
        return reply

    def opening(self) -> list[Event]:
        return [self._event("created", response=self.describe()), self.heartbeat()]

    def heartbeat(self) -> Event:
        """Codex takes no comment for a sign of life."""
        return self._event("in_progress", response=self.describe())

    def closing(self, error: ApiError | None) -> list[Event]:
        response = self.describe()
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        else:
            self._remember()
        return [self._event(response["status"], response=response)]

    def open(self, block: Block) -> Iterator[Event]:
        item = self._describe_item(block) | {"status": "in_progress"}
        empty = item | {"content": []} if "content" in item else item
        yield self._event("output_item.added", output_index=block.index, item=empty)
        for part in item.get("content", ()):
            yield self._event("content_part.added", **self._place(block), part=part)

    def grow(self, block: Block, text: str) -> Iterator[Event]:
        """A custom tool's input is inside JSON, and is passed on when that is whole."""
        if self._type_of(block) != "custom_tool_call":
            yield self._text_event(block, "delta", delta=text)

    def close(self, block: Block) -> Iterator[Event]:
        item = self._describe_item(block)
        text, (_, field) = item.get("input", block.text), _STREAMS[item["type"]]
        if field == "input":
            yield self._text_event(block, "delta", delta=text)
        yield self._text_event(block, "done", **{field: text})
        for part in item.get("content", ()):
            yield self._event("content_part.done", **self._place(block), part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _type_of(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        is_custom = isinstance(self._tools[block.name].tool, CustomTool)
        return "custom_tool_call" if is_custom else "function_call"

    def _describe_item(self, block: Block) -> Json:
        kind, status = self._type_of(block), "completed" if block.is_whole else "incomplete"
        item = {"id": _item_id(block), "type": kind, "status": status}
        if kind == "reasoning":
            part = {"type": "reasoning_text", "text": block.text}
            return item | {"summary": [], "content": [part]}
        if kind == "message":
            text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [text]}
        tool, namespace = self._tools[block.name]
        item |= {"call_id": f"call_{block.key}", "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if kind == "function_call":
            return item | {"arguments": block.text}
        return item | {"input": _read_input(block.text)}

    def _place(self, block: Block) -> Json:
        within = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": _item_id(block), "output_index": block.index, **within}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Event:
        name, _ = _STREAMS[self._type_of(block)]
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{name}.{stage}", **self._place(block), **fields)

    def _event(self, name: str, **fields: Any) -> Event:
        kind = f"response.{name}"
        return Event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _count_tokens(self) -> Json:
        num_input, usage = len(self.prompt.request.prompt), self.usage
        cached = {"cached_tokens": self.prompt.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": num_input,
            "input_tokens_details": cached,
            "output_tokens": usage.num_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
            "total_tokens": num_input + usage.num_tokens,
        }

    def _remember(self) -> None:
        if not self._keep:
            return
        for block in self.blocks:
            if block.kind == "reasoning":
                self._transcript.add_reasoning(block.text)
            elif block.kind == "text":
                self._transcript.add_text("assistant", block.text)
            else:
                self._transcript.add_call(f"call_{block.key}", block.name, block.text)
        self._keep(self._id, self._transcript.messages)


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.key


def _read_input(arguments: str) -> str:
    """If the model has not kept to the one argument, the tool gets all that it wrote."""
    with suppress(ValueError):
        given = from_json(arguments)
        if len(given) == 1 and isinstance(text := next(iter(given.values())), str):
            return text
    return arguments
