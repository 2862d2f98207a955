"""Workers as child processes that cannot outlive their parent. Both ends of the tie are here."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Self

from paradraft.errors import UserError

_IS_CHILD = "PARADRAFT_CHILD"
_LISTENING = "Listening on "


class Child:
    def __init__(self, role: str, arguments: Sequence[str]) -> None:
        self._role = role
        self._is_stopping = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "paradraft", role, "--port=0", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            errors="replace",
            env={**os.environ, _IS_CHILD: "1"},
            start_new_session=True,  # Ctrl-C goes to the parent, which stops things in order
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        with suppress(ProcessLookupError):  # A worker has nothing to save, and may be frozen.
            os.killpg(self._process.pid, signal.SIGKILL)  # vLLM's processes go with it
        self._process.wait()

    def wait_for_address(self) -> str:
        """Whatever else it prints is passed on, or a full pipe would block it."""
        assert self._process.stdout is not None
        for line in (lines := self._process.stdout):
            if line.startswith(_LISTENING):
                threading.Thread(target=_pass_on, args=[lines], daemon=True).start()
                return line.removeprefix(_LISTENING).strip()
            _pass_on([line])
        raise UserError(f"The {self._role} did not start (exit status {self._process.wait()}).")

    def on_death(self, callback: Callable[[int], object]) -> None:
        """Calls back from another thread, with the exit status, unless we ended it ourselves."""

        def watch() -> None:
            status = self._process.wait()
            if not self._is_stopping:
                callback(status)

        threading.Thread(target=watch, daemon=True).start()


def _pass_on(lines: Iterable[str]) -> None:
    for line in lines:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), line.encode(errors="replace"))


def announce(address: str) -> None:
    print(_LISTENING + address, flush=True)


def follow_parent() -> None:
    """In a child: exits when the parent's end of the pipe closes, even if it was killed."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    if os.environ.get(_IS_CHILD):
        threading.Thread(target=watch, daemon=True).start()
