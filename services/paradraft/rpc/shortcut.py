"""Calls between two processes of one machine, over a Unix socket.

A gRPC call passes through several threads at each end, and waking them takes longer than a small
drafter's round. This wakes one. A message is its length, a flag for an error, and its bytes.
"""

import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from paradraft.errors import UserError
from paradraft.rpc.transport import MAX_MESSAGE_BYTES

MAX_CONNECTIONS = 8

_HEADER = struct.Struct("<I?")
_PREFIX = "\0paradraft-"  # Linux's abstract names need no file, and end with their process


class ShortcutServer:
    """`answer` runs on a thread for each connection. Its UserError goes to the caller."""

    def __init__(self, answer: Callable[[bytes], bytes], name: str = "") -> None:
        self.name = (name or secrets.token_hex(16)) if sys.platform == "linux" else ""
        self._answer = answer
        self._vacancies = threading.Semaphore(MAX_CONNECTIONS)
        self._listener = listen_at(self.name) if self.name else socket.socket(socket.AF_UNIX)
        if self.name:
            threading.Thread(target=self._accept, name="shortcut", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while self._vacancies.acquire():
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                while True:
                    request = _receive(connection, deadline=None)
                    try:
                        _send(connection, self._answer(request))
                    except UserError as error:
                        _send(connection, str(error).encode(), is_error=True)
        finally:
            self._vacancies.release()


class Shortcut:
    """Every failure is an OSError, after which it is closed: a late reply must not be read."""

    def __init__(self, name: str) -> None:
        self._connection = connect_to(name)

    def call(self, request: bytes, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        try:
            self._connection.settimeout(seconds)
            _send(self._connection, request)
            return _receive(self._connection, deadline)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()


def listen_at(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_PREFIX + name)
    listener.listen()
    return listener


def connect_to(name: str) -> socket.socket:
    """Never waits: it fails if the listener's queue is full."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(_PREFIX + name)
    except OSError:
        connection.close()
        raise
    return connection


def _send(connection: socket.socket, message: bytes, *, is_error: bool = False) -> None:
    connection.sendall(_HEADER.pack(len(message), is_error) + message, socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket, deadline: float | None) -> bytes:
    length, is_error = _HEADER.unpack(_read(connection, _HEADER.size, deadline))
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message is larger than {MAX_MESSAGE_BYTES} bytes")
    message = _read(connection, length, deadline)
    if is_error:
        raise ConnectionError(message[:500].decode(errors="replace"))
    return message


def _read(connection: socket.socket, length: int, deadline: float | None) -> bytes:
    parts = []
    while length:
        if deadline is not None:
            connection.settimeout(max(0, deadline - time.monotonic()))
        parts.append(connection.recv(length))
        if not parts[-1]:
            raise ConnectionError("the other end hung up")
        length -= len(parts[-1])
    return b"".join(parts)
