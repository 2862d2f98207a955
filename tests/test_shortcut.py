"""The Unix socket between two workers of one machine."""

import os
import random
import socket
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from paradraft.core.errors import UserError
from paradraft.rpc import shortcut
from paradraft.rpc.shortcut import Shortcut, ShortcutServer, connect_to, name_of


def test_messages_of_any_size_arrive_whole():
    with closing(ShortcutServer(lambda request: request[::-1])) as server:
        client = Shortcut(server.key)
        for size in (0, 1, 5000, 3_000_000):
            message = random.Random(size).randbytes(size)
            assert client.call(message, 20) == message[::-1]
        client.close()


def test_a_late_reply_is_never_taken_for_the_next():
    thawed = threading.Event()
    with closing(ShortcutServer(lambda request: thawed.wait(20) and request)) as server:
        client = Shortcut(server.key)
        with pytest.raises(OSError, match=r"timed out|unavailable"):
            client.call(b"first", 0.05)
        thawed.set()
        with pytest.raises(OSError, match="Bad file descriptor"):
            client.call(b"second", 20)
        with closing(Shortcut(server.key)) as client:
            assert client.call(b"third", 20) == b"third"


def test_a_refusal_reaches_the_caller_and_frees_the_connection():
    def refuse(_):
        raise UserError("Not today.")

    with closing(ShortcutServer(refuse)) as server:
        for _ in range(2 * shortcut.MAX_CONNECTIONS):
            with pytest.raises(OSError, match="Not today"):
                Shortcut(server.key).call(b"", 20)


def test_a_reply_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(shortcut, "MAX_MESSAGE_BYTES", 100)
    with (
        closing(ShortcutServer(lambda _: bytes(101))) as server,
        pytest.raises(OSError, match="larger than 100 bytes"),
    ):
        Shortcut(server.key).call(b"", 20)


def test_the_name_that_anyone_can_list_opens_nothing():
    asked = []
    with closing(ShortcutServer(asked.append)) as server:
        listed = Path("/proc/net/unix").read_text()
        assert name_of(server.key) in listed
        assert server.key not in listed
        with connect_to(name_of(server.key)) as stranger:
            stranger.settimeout(20)
            stranger.sendall(name_of(server.key).encode())
            assert stranger.recv(1) == b""
    assert not asked


def test_connections_without_the_key_take_no_place_and_are_closed(monkeypatch):
    monkeypatch.setattr(shortcut, "OPENING_SECONDS", 1)
    with closing(ShortcutServer(bytes.upper)) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect_to(name_of(server.key))) for _ in range(20)]
        assert stack.enter_context(closing(Shortcut(server.key))).call(b"a", 20) == b"A"
        for connection in idle:
            connection.settimeout(20)
            assert connection.recv(1) == b""


def test_a_caller_that_finds_no_place_is_told_so_at_once():
    with closing(ShortcutServer(bytes.upper)) as server, ExitStack() as stack:
        for _ in range(shortcut.MAX_CONNECTIONS):
            stack.enter_context(closing(Shortcut(server.key)))
        with pytest.raises(OSError, match="every place is taken"):
            Shortcut(server.key)


def test_neither_end_talks_to_another_user(monkeypatch):
    with closing(ShortcutServer(bytes.upper)) as server, socket.socket(socket.AF_UNIX) as caller:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(OSError, match="another user"):
            Shortcut(server.key)
        caller.connect("\0paradraft-" + name_of(server.key))
        with pytest.raises(ConnectionError):  # noqa: PT012
            caller.sendall(server.key.encode())
            shortcut._receive(caller, time.monotonic() + 20)
