"""Calls between two processes of one machine and one user, over a Unix socket.

A gRPC call passes through several threads at each end, and waking them takes longer than a small
drafter's round. This wakes one. A message is its length, a gRPC status code, and its bytes.

Anyone can list the sockets' names. So a connection opens with a key, whose hash is the name.
"""

import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from paradraft.core.errors import UserError
from paradraft.rpc.transport import MAX_MESSAGE_BYTES

MAX_CONNECTIONS = 8  # that have given the key
OPENING_SECONDS = 2.0
RETRY_SECONDS = 0.1

HEADER = struct.Struct("<IB")
_FAILED = 2  # UNKNOWN
_CREDENTIALS = struct.Struct("iII")  # of a peer: its process, user and group
_PREFIX = "\0paradraft-"  # Linux's abstract names need no file, and end with their process


class LocalServer:
    """`answer` runs on a thread for each connection. Its UserError goes to the caller."""

    def __init__(self, answer: Callable[[bytes], bytes], key: str = "") -> None:
        self.key = (key or make_key()) if sys.platform == "linux" else ""
        self._answer = answer
        self._vacancies = threading.Semaphore(MAX_CONNECTIONS)
        self._closed = threading.Event()
        self._listener = listen_at(name_of(self.key)) if self.key else socket.socket(socket.AF_UNIX)
        if self.key:
            threading.Thread(target=self._accept, name="shortcut", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # such as a lack of file descriptors, which passes
                if self._closed.wait(RETRY_SECONDS):
                    return
                continue
            if is_own_user(connection):
                threading.Thread(target=self._admit, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _admit(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            given = _read(connection, len(self.key), time.monotonic() + OPENING_SECONDS)
            if not secrets.compare_digest(given, self.key.encode()):
                return
            if not self._vacancies.acquire(timeout=OPENING_SECONDS / 2):
                _send(connection, b"every place is taken", _FAILED)
                return
            try:
                connection.settimeout(None)
                _send(connection, b"")
                self._serve(connection)
            finally:
                self._vacancies.release()

    def _serve(self, connection: socket.socket) -> None:
        while True:
            request = _receive(connection, deadline=None)
            try:
                _send(connection, self._answer(request))
            except UserError as error:
                _send(connection, str(error).encode(), _FAILED)


class LocalChannel:
    """Every failure is an OSError, after which it is closed: a late reply must not be read."""

    def __init__(self, key: str) -> None:
        """Returns once it has been given a place."""
        self._connection = connect_to(name_of(key))
        self._exchange(key.encode(), OPENING_SECONDS)

    def call(self, request: bytes, seconds: float) -> bytes:
        return self._exchange(frame(request), seconds)

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, outgoing: bytes, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        try:
            self._connection.settimeout(seconds)
            self._connection.sendall(outgoing, socket.MSG_NOSIGNAL)
            return _receive(self._connection, deadline)
        except OSError:
            self.close()
            raise


def make_key() -> str:
    return secrets.token_hex(16)


def name_of(key: str) -> str:
    return sha256(key.encode()).hexdigest()[:32]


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
        if not is_own_user(connection):  # anyone can take the name of a worker that has died
            raise ConnectionError("another user holds the socket")
    except OSError:
        connection.close()
        raise
    return connection


def is_own_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)[1] == os.geteuid()


def frame(message: bytes, status: int = 0) -> bytes:
    return HEADER.pack(len(message), status) + message


def read_header(header: bytes) -> tuple[int, int]:
    length, status = HEADER.unpack(header)
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message is larger than {MAX_MESSAGE_BYTES} bytes")
    return length, status


def _send(connection: socket.socket, message: bytes, status: int = 0) -> None:
    connection.sendall(frame(message, status), socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket, deadline: float | None) -> bytes:
    length, is_error = read_header(_read(connection, HEADER.size, deadline))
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
