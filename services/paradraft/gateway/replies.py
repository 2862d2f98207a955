"""Pieces of text as OpenAI's response objects and server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.completion import Piece
from paradraft.gateway.logprobs import LogprobWriter
from paradraft.gateway.schemas import StreamOptions

Json = dict[str, Any]


class Reply:
    def __init__(
        self, model: str, num_prompt_tokens: int, logprobs: LogprobWriter | None, *, is_chat: bool
    ) -> None:
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._is_chat = is_chat
        self._logprobs = logprobs
        self._num_prompt_tokens = num_prompt_tokens
        self._common = {"id": self.id, "created": int(time.time()), "model": model}

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        received = [piece async for piece in pieces]
        text, last = "".join(piece.text for piece in received), received[-1]
        last = last._replace(scored=[entry for piece in received for entry in piece.scored])
        message = {"role": "assistant", "content": text}
        content = {"message": message} if self._is_chat else {"text": text}
        return {
            **self._common,
            "object": "chat.completion" if self._is_chat else "text_completion",
            "choices": [self._choice(content, last)],
            "usage": self._usage(last),
        }

    async def events(
        self, first: Piece, rest: AsyncIterator[Piece], options: StreamOptions
    ) -> AsyncGenerator[bytes]:
        piece = first
        yield self._chunk(piece, options, role="assistant")
        try:
            async for piece in rest:
                if piece.text or piece.scored or piece.finish_reason:
                    yield self._chunk(piece, options)
        except ApiError as error:  # too late for a status code
            yield event(error.body)
        else:
            if options.include_usage:
                yield self._chunk_event({"choices": [], "usage": self._usage(piece)})
        yield b"data: [DONE]\n\n"

    def _chunk(self, piece: Piece, options: StreamOptions, **opening: str) -> bytes:
        delta = {**opening, "content": piece.text}
        content = {"delta": delta} if self._is_chat else {"text": piece.text}
        fields: Json = {"choices": [self._choice(content, piece)]}
        if options.include_usage or options.continuous_usage_stats:
            fields["usage"] = self._usage(piece) if options.continuous_usage_stats else None
        return self._chunk_event(fields)

    def _chunk_event(self, fields: Json) -> bytes:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return event({**self._common, "object": kind, **fields})

    def _choice(self, content: Json, piece: Piece) -> Json:
        logprobs = self._logprobs and self._logprobs.write(piece.scored)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _usage(self, piece: Piece) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": piece.num_tokens,
            "total_tokens": self._num_prompt_tokens + piece.num_tokens,
        }


def event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
