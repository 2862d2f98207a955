"""Limits on connections that have not sent a whole request. uvicorn would keep them for ever."""

import asyncio
import resource
from contextlib import suppress
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 4096
SPARE_FILES = 512  # for workers' sockets and the like
MAX_HEAD_BYTES = 2**16
SILENCE_SECONDS, REQUEST_SECONDS = 20.0, 120.0  # within a request, and for all of it
KEEP_ALIVE_SECONDS = 620  # a client or a proxy must be the first to close, and some wait 600


class Connection(HttpToolsProtocol):
    """Beyond the limit, a new one takes the place of the one that has been of no use for longest.

    So idle connections can never lock out a probe or a client.
    """

    limit: ClassVar[int] = MAX_CONNECTIONS
    _unused: ClassVar[dict["Connection", None]] = {}  # in order

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timer: asyncio.TimerHandle | None = None
        self._began = self._last_heard = 0.0
        self._head_bytes: int | None = 0  # None while a body is read

    @classmethod
    def find_room(cls) -> None:
        """Systems often start a process with room for 1,024 files."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_CONNECTIONS  # a burst is accepted before any is closed
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                raised = min(wanted, hard) if hard >= 0 else wanted
                resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
                soft = raised
            cls.limit = min(MAX_CONNECTIONS, max(soft - SPARE_FILES, soft // 2))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        if len(self.connections) > self.limit:
            next(iter(self._unused))._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._timer and self.cycle.response_complete:
            self._await_request()
        self._last_heard, before = self.loop.time(), self._head_bytes
        if before is not None:
            self._head_bytes = before + len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
        self._stop_waiting()
        if self.cycle.response_complete:  # it was refused before its body had come
            self._unused[self] = None
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._unused[self] = None
        super().on_response_complete()

    def _await_request(self) -> None:
        self._began = self._last_heard = self.loop.time()
        self._unused.pop(self, None)
        self._unused[self] = None
        self._check_time()

    def _check_time(self) -> None:
        deadline = min(self._last_heard + SILENCE_SECONDS, self._began + REQUEST_SECONDS)
        if self.loop.time() < deadline:
            self._timer = self.loop.call_later(deadline - self.loop.time(), self._check_time)
        else:
            self._drop()

    def _stop_waiting(self) -> None:
        self._unused.pop(self, None)
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _drop(self) -> None:
        self._stop_waiting()
        self.connections.discard(self)
        self.transport.abort()
