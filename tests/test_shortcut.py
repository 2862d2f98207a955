"""The Unix socket between two workers of one machine."""

import random
import threading
from contextlib import closing

import pytest

from paradraft.errors import UserError
from paradraft.rpc import shortcut
from paradraft.rpc.shortcut import Shortcut, ShortcutServer


def test_messages_of_any_size_arrive_whole():
    with closing(ShortcutServer(lambda request: request[::-1])) as server:
        client = Shortcut(server.name)
        for size in (0, 1, 5000, 3_000_000):
            message = random.Random(size).randbytes(size)
            assert client.call(message, 20) == message[::-1]
        client.close()


def test_a_late_reply_is_never_taken_for_the_next():
    thawed = threading.Event()
    with closing(ShortcutServer(lambda request: thawed.wait(20) and request)) as server:
        client = Shortcut(server.name)
        with pytest.raises(OSError, match=r"timed out|unavailable"):
            client.call(b"first", 0.05)
        thawed.set()
        with pytest.raises(OSError, match="Bad file descriptor"):
            client.call(b"second", 20)
        with closing(Shortcut(server.name)) as client:
            assert client.call(b"third", 20) == b"third"


def test_a_refusal_reaches_the_caller_and_frees_the_connection():
    def refuse(_):
        raise UserError("Not today.")

    with closing(ShortcutServer(refuse)) as server:
        for _ in range(2 * shortcut.MAX_CONNECTIONS):
            with pytest.raises(OSError, match="Not today"):
                Shortcut(server.name).call(b"", 20)


def test_a_reply_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(shortcut, "MAX_MESSAGE_BYTES", 100)
    with (
        closing(ShortcutServer(lambda _: bytes(101))) as server,
        pytest.raises(OSError, match="larger than 100 bytes"),
    ):
        Shortcut(server.name).call(b"", 20)
