"""Sends a completion, and stops generating as soon as its client leaves."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.completion import Piece
from paradraft.gateway.replies import Reply, event
from paradraft.gateway.schemas import GenerationBody


class CompletionResponse(Response):
    """Starlette's responses notice a client's leaving only while they stream."""

    def __init__(self, body: GenerationBody, reply: Reply, pieces: AsyncGenerator[Piece]) -> None:
        super().__init__()
        self._request_body = body
        self._reply = reply
        self._pieces = pieces
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body is read, so only a disconnect is left
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        except asyncio.CancelledError:  # how uvicorn ends what is still open at shutdown
            sending.cancel()
            error = ApiError(503, "The server is shutting down.")
            if self._is_streaming:
                await send({"type": "http.response.body", "body": event(error.body)})
            else:
                await error.response()(scope, receive, send)
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"x-request-id": self._reply.id}
        async with aclosing(self._pieces) as pieces:
            if not self._request_body.stream:
                response = JSONResponse(await self._reply.whole(pieces), headers=headers)
                await response(scope, receive, send)
                return
            first = await anext(pieces)  # until now, a refusal can still be a status code
            headers |= {"content-type": "text/event-stream", "cache-control": "no-cache"}
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": encoded})
            self._is_streaming = True
            async for data in self._reply.events(first, pieces, self._request_body.stream_options):
                await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body"})
