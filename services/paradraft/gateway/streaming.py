"""Sends a completion, and stops generating as soon as its client leaves."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.bodies.schema import Json
from paradraft.gateway.completion import ChoiceDelta
from paradraft.gateway.offload import offload
from paradraft.gateway.replies import Reply
from paradraft.gateway.runner import Deltas
from paradraft.gateway.web import error_response

MAX_STALL_SECONDS = 60  # a client that stops reading would keep its place in the queue for ever
MAX_LOGPROBS_ON_THE_LOOP = 1000

_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


class CompletionResponse(Response):
    """Starlette's responses notice a client's leaving only while they stream."""

    def __init__(self, reply: Reply, pieces: Deltas) -> None:
        super().__init__()
        self._reply = reply
        self._pieces = pieces
        self._is_streaming = False
        self._deadline = math.inf  # of a write. A timer for each would cost more than the write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body is read, so only a disconnect is left
        try:
            while not (sending.done() or leaving.done()) and time.monotonic() < self._deadline:
                await asyncio.wait(
                    [sending, leaving],
                    timeout=MAX_STALL_SECONDS / 10,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            if sending.done():
                sending.result()
        except asyncio.CancelledError:  # how uvicorn ends what is still open at shutdown
            sending.cancel()
            error = ApiError(503, "The server is shutting down.")
            if self._is_streaming:
                await send({"type": "http.response.body", "body": _event(json.dumps(error.body))})
            else:
                await error_response(error)(scope, receive, send)
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        async with aclosing(self._pieces) as pieces:
            if reply.is_stream:
                await self._stream(pieces, send)
                return
            received = [piece async for piece in pieces]
        content = await _encode(partial(reply.whole, received), reply.count_logprobs(received))
        headers = {"x-request-id": reply.id, "content-type": "application/json"}
        await Response(content, headers=headers)(scope, receive, send)

    async def _stream(self, pieces: Deltas, send: Send) -> None:
        async def send_event(make: Callable[[], Json | None], num_logprobs: int = 0) -> None:
            if text := await _encode(make, num_logprobs):
                self._deadline = time.monotonic() + MAX_STALL_SECONDS
                await send({"type": "http.response.body", "body": _event(text), "more_body": True})
                self._deadline = math.inf

        reply = self._reply
        piece: ChoiceDelta | None = await anext(pieces)  # until now, a refusal can be a status code
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-request-id", reply.id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._is_streaming = True
        try:
            for empty in reply.announcements():
                await send_event(partial(reply.chunk, empty))
            while piece:
                await send_event(partial(reply.chunk, piece), reply.count_logprobs([piece]))
                piece = await anext(pieces, None)
            await send_event(reply.last_chunk)
        except ApiError as error:
            await send_event(error.body.copy)
        await send({"type": "http.response.body", "body": _event("[DONE]")})


async def _encode(make: Callable[[], Json | None], num_logprobs: int) -> str:
    if num_logprobs > MAX_LOGPROBS_ON_THE_LOOP:  # bit by bit, since one call would hold the GIL
        return await offload(lambda: "".join(_ENCODER.iterencode(make())), is_large=True)
    content = make()
    return _ENCODER.encode(content) if content else ""


def _event(text: str) -> bytes:
    return f"data: {text}\n\n".encode()
