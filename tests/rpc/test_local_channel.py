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
from paradraft.rpc import local_channel
from paradraft.rpc.local_channel import LocalChannel, LocalServer, connect_to, name_of


def test_messages_of_any_size_arrive_whole():
    with closing(LocalServer(lambda request: request[::-1])) as server:
        client = LocalChannel(server.key)
        for size in (0, 1, 5000, 3_000_000):
            message = random.Random(size).randbytes(size)
            assert client.call(message, 20) == message[::-1]
        client.close()


def test_a_late_reply_is_never_taken_for_the_next():
    thawed = threading.Event()
    with closing(LocalServer(lambda request: thawed.wait(20) and request)) as server:
        client = LocalChannel(server.key)
        with pytest.raises(OSError, match=r"timed out|unavailable"):
            client.call(b"first", 0.05)
        thawed.set()
        with pytest.raises(OSError, match="Bad file descriptor"):
            client.call(b"second", 20)
        with closing(LocalChannel(server.key)) as client:
            assert client.call(b"third", 20) == b"third"


def test_a_refusal_reaches_the_caller_and_frees_the_connection():
    def refuse(_):
        raise UserError("Not today.")

    with closing(LocalServer(refuse)) as server:
        for _ in range(2 * local_channel.MAX_CONNECTIONS):
            with pytest.raises(OSError, match="Not today"):
                LocalChannel(server.key).call(b"", 20)


def test_a_reply_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(local_channel, "MAX_MESSAGE_BYTES", 100)
    with (
        closing(LocalServer(lambda _: bytes(101))) as server,
        pytest.raises(OSError, match="larger than 100 bytes"),
    ):
        LocalChannel(server.key).call(b"", 20)


def test_the_name_that_anyone_can_list_opens_nothing():
    asked = []
    with closing(LocalServer(asked.append)) as server:
        listed = Path("/proc/net/unix").read_text()
        assert name_of(server.key) in listed
        assert server.key not in listed
        with connect_to(name_of(server.key)) as stranger:
            stranger.settimeout(20)
            stranger.sendall(name_of(server.key).encode())
            assert stranger.recv(1) == b""
    assert not asked


def test_connections_without_the_key_take_no_place_and_are_closed(monkeypatch):
    monkeypatch.setattr(local_channel, "OPENING_SECONDS", 1)
    with closing(LocalServer(bytes.upper)) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect_to(name_of(server.key))) for _ in range(20)]
        assert stack.enter_context(closing(LocalChannel(server.key))).call(b"a", 20) == b"A"
        for connection in idle:
            connection.settimeout(20)
            assert connection.recv(1) == b""


def test_a_caller_that_finds_no_place_is_told_so_at_once():
    with closing(LocalServer(bytes.upper)) as server, ExitStack() as stack:
        for _ in range(local_channel.MAX_CONNECTIONS):
            stack.enter_context(closing(LocalChannel(server.key)))
        with pytest.raises(OSError, match="every place is taken"):
            LocalChannel(server.key)


def test_neither_end_talks_to_another_user(monkeypatch):
    with closing(LocalServer(bytes.upper)) as server, socket.socket(socket.AF_UNIX) as caller:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(OSError, match="another user"):
            LocalChannel(server.key)
        caller.connect("\0paradraft-" + name_of(server.key))
        with pytest.raises(ConnectionError):  # noqa: PT012
            caller.sendall(server.key.encode())
            local_channel._receive(caller, time.monotonic() + 20)
