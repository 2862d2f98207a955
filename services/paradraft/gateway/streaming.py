"""Sends a completion, and stops generating as soon as its client leaves."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects.base import COMMENT, Event, Reply
from paradraft.gateway.offload import offload
from paradraft.gateway.web import error_response
from paradraft.text.completion import ChoiceDelta
from paradraft.text.planning import JobPlan
from paradraft.text.running import Deltas

MAX_STALL_SECONDS = 60  # a client that stops reading would keep its place in the queue for ever
MAX_LOGPROBS_ON_THE_LOOP = 1000
HEARTBEAT_SECONDS = 10  # of silence. Proxies and clients give up after 30 or more

_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))

Encode = Callable[[Json], str]


class CompletionResponse(Response):
    """Starlette's responses notice a client's leaving only while they stream."""

    def __init__(self, plan: JobPlan, reply: Reply, request_id: str, pieces: Deltas) -> None:
        super().__init__()
        self._plan, self._reply, self._id = plan, reply, request_id
        self._opened: set[int] = set()  # the choices that have had a delta
        self._pieces = pieces
        self._is_streaming = False
        self._deadline = math.inf  # of a write. A timer for each would cost more than the write
        self._last_sent = time.monotonic()
        self._turn = asyncio.Lock()  # of the stream and its heartbeat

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
                body = _frame(self._reply.closing(error), _ENCODER.encode)
                await send({"type": "http.response.body", "body": body})
            else:
                await error_response(error, scope["path"])(scope, receive, send)
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            if self._plan.job.is_stream:
                await self._stream(pieces, send)
                return
            received = [piece async for piece in pieces]
        content = await self._write(
            lambda encode: encode(self._reply.whole(received)).encode(), received
        )
        headers = {"x-request-id": self._id, "content-type": "application/json"}
        await Response(content, headers=headers)(scope, receive, send)

    async def _stream(self, pieces: Deltas, send: Send) -> None:
        """Until something has been sent, a refusal can be a status."""
        reply, failure = self._reply, None
        beating = asyncio.create_task(self._keep_alive(send))
        try:
            async for piece in pieces:
                await self._send_events(send, partial(reply.events, piece), piece)
        except ApiError as error:
            if not self._is_streaming:
                raise
            failure = error
        finally:
            beating.cancel()
        await self._send_events(send, partial(reply.closing, failure))
        await send({"type": "http.response.body"})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + HEARTBEAT_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_sent + HEARTBEAT_SECONDS:
                await self._send_events(send, lambda: [self._reply.heartbeat()])

    async def _send_events(
        self, send: Send, make: Callable[[], list[Event]], *shown: ChoiceDelta
    ) -> None:
        async with self._turn:
            opening = []
            if not self._is_streaming:
                headers = [
                    (b"content-type", b"text/event-stream"),
                    (b"cache-control", b"no-cache"),
                    (b"x-request-id", self._id.encode()),
                ]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._is_streaming, opening = True, self._reply.opening()
            if body := await self._write(lambda encode: _frame(opening + make(), encode), shown):
                self._deadline = time.monotonic() + MAX_STALL_SECONDS
                await send({"type": "http.response.body", "body": body, "more_body": True})
                self._deadline, self._last_sent = math.inf, time.monotonic()

    async def _write(self, write: Callable[[Encode], bytes], shown: Sequence[ChoiceDelta]) -> bytes:
        """Many logprobs are written off the loop, bit by bit: one call would hold the GIL."""
        opening = {piece.choice for piece in shown} - self._opened
        self._opened |= opening
        positions = [entry.logprobs for piece in shown for entry in piece.scored]
        positions += [one for choice in opening for one in self._plan.prompt_of(choice).logprobs]
        if positions and len(positions) * (1 + len(positions[0].top)) > MAX_LOGPROBS_ON_THE_LOOP:
            slowly = partial(write, lambda content: "".join(_ENCODER.iterencode(content)))
            return await offload(slowly, is_large=True)
        return write(_ENCODER.encode)


def _frame(events: Sequence[Event], encode: Encode) -> bytes:
    return "".join(_frame_one(event, encode) for event in events).encode()


def _frame_one(event: Event, encode: Encode) -> str:
    if event == COMMENT:
        return ": keep-alive\n\n"
    data = event.data if isinstance(event.data, str) else encode(event.data)
    return f"event: {event.name}\n" * bool(event.name) + f"data: {data}\n\n"
