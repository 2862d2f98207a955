"""Generate calls between two processes of one machine, each on a Unix socket of its own.

Through gRPC, each step's tokens would wake several threads at each end. Messages and keys are as in
local_channel.py. Only gRPC gives the key out, so the socket admits nobody whom gRPC would not.
"""

import asyncio
import logging
import secrets
import socket
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, closing, suppress

import grpc
from google.protobuf.message import DecodeError

from paradraft.core.errors import BrokenModelError, OverloadedError, UserError
from paradraft.rpc.local_channel import (
    HEADER,
    connect_to,
    frame,
    is_own_user,
    listen_at,
    make_key,
    name_of,
    read_header,
)
from paradraft.rpc.verifier_pb2 import GenerateRequest, GenerateResponse, Shortcut

log = logging.getLogger(__name__)

MAX_STREAMS = 64  # of one caller, since each takes file descriptors. The rest go by gRPC
BACKLOG = 1024
REQUEST_SECONDS = 10.0

_CODES = {code.value[0]: code for code in grpc.StatusCode}

MAX_HURRIED_BYTES = 2048  # which a Unix socket takes whole or not at all

# From any thread, and only until the generator has yielded. False if it must yield that instead.
Hurry = Callable[[GenerateResponse], bool]
Generate = Callable[[GenerateRequest, Hurry], AsyncGenerator[GenerateResponse]]


class _Outlet:
    """Lets the engine's own thread send, since the event loop's would take its GIL."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        # The loop may close its descriptor at any time, and give the number to another caller.
        self._connection: socket.socket = writer.get_extra_info("socket").dup()
        self._lock = threading.Lock()

    def send(self, response: GenerateResponse) -> bool:
        data, flags = frame(response.SerializeToString()), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        try:
            with self._lock:
                return len(data) <= MAX_HURRIED_BYTES and self._connection.send(data, flags) > 0
        except OSError:
            return False

    def close(self) -> None:
        with self._lock:
            self._connection.close()


class StreamServer:
    def __init__(self, generate: Generate) -> None:
        self.shortcut = Shortcut()  # which stays empty on systems without abstract sockets
        self._generate = generate
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        if sys.platform == "linux":
            self.shortcut = Shortcut(name=name_of(key := make_key()), key=key.encode())
            listener = listen_at(self.shortcut.name)
            self._server = await asyncio.start_unix_server(
                self._serve, sock=listener, backlog=BACKLOG
            )

    def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        try:
            with closing(writer), suppress(OSError, EOFError, DecodeError, asyncio.CancelledError):
                if not is_own_user(writer.get_extra_info("socket")):
                    return
                async with asyncio.timeout(REQUEST_SECONDS):
                    key = await reader.readexactly(len(self.shortcut.key))
                    if not secrets.compare_digest(key, self.shortcut.key):
                        return
                    request = GenerateRequest.FromString(await _receive(reader))
                answer = asyncio.create_task(self._answer(request, writer))
                try:
                    await reader.read(1)  # until either end hangs up
                finally:
                    answer.cancel()
        finally:
            self._connections.remove(writer)

    async def _answer(self, request: GenerateRequest, writer: asyncio.StreamWriter) -> None:
        with closing(writer), ExitStack() as parts:
            try:
                outlet = parts.enter_context(closing(_Outlet(writer)))
                async with aclosing(self._generate(request, outlet.send)) as responses:
                    async for response in responses:
                        writer.write(frame(response.SerializeToString()))
                        with suppress(OSError):  # the caller has left, and a cancellation follows
                            await writer.drain()
            except (UserError, OverloadedError) as error:
                writer.write(frame(str(error).encode(), status_of(error).value[0]))
            except Exception:
                log.exception("A Generate call failed.")
                writer.write(frame(b"", grpc.StatusCode.UNKNOWN.value[0]))


class StreamCall:
    """Stands in for gRPC's own call."""

    def __init__(self, shortcut: Shortcut, request: GenerateRequest) -> None:
        """An OSError means that gRPC must do, as from another machine or network namespace."""
        if not shortcut.name:
            raise ConnectionError("the verifier offers no shortcut")
        self._connection = connect_to(shortcut.name)
        self._opening = shortcut.key + frame(request.SerializeToString())
        self._is_cancelled = False

    async def __aiter__(self) -> AsyncGenerator[GenerateResponse]:
        try:
            reader, writer = await asyncio.open_unix_connection(sock=self._connection)
            with closing(writer):
                writer.write(self._opening)
                response = GenerateResponse()
                while not response.finish_reason:
                    yield (response := GenerateResponse.FromString(await _receive(reader)))
        except (OSError, EOFError) as error:
            if self._is_cancelled:
                raise asyncio.CancelledError from None
            raise _failure(grpc.StatusCode.UNAVAILABLE, str(error)) from error

    async def code(self) -> grpc.StatusCode:
        """After the last response."""
        return grpc.StatusCode.OK

    def cancel(self) -> None:
        self._is_cancelled = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # which both ends' readers notice


def status_of(error: UserError | OverloadedError) -> grpc.StatusCode:
    match error:
        case OverloadedError():
            return grpc.StatusCode.RESOURCE_EXHAUSTED
        case BrokenModelError():
            return grpc.StatusCode.DATA_LOSS
    return grpc.StatusCode.INVALID_ARGUMENT


async def _receive(reader: asyncio.StreamReader) -> bytes:
    length, code = read_header(await reader.readexactly(HEADER.size))
    content = await reader.readexactly(length)
    if code:
        raise _failure(_CODES.get(code, grpc.StatusCode.UNKNOWN), content.decode(errors="replace"))
    return content


def _failure(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
