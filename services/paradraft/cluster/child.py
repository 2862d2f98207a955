"""Workers as child processes that cannot outlive their parent. Both ends of the tie are here."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from paradraft.core.errors import UserError
from paradraft.core.settings.base import Settings
from paradraft.core.settings.services import Service
from paradraft.core.threads import follow_parent

_IS_CHILD = "PARADRAFT_CHILD"
_LISTENING, _FAILED = "Listening on ", "Failed: "


class Child:
    def __init__(self, settings: Service) -> None:
        self._role = settings.role
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "paradraft", settings.role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            errors="replace",
            env={**os.environ, _IS_CHILD: "1"},
            start_new_session=True,  # Ctrl-C goes to the parent, which stops things in order
        )
        self.pid, self.node = self._process.pid, socket.gethostname()
        self._is_killed = False
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # its exit status will tell
            print(settings.to_json(), file=self._process.stdin, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def wait_for_address(self) -> str:
        """Whatever else it prints is passed on, or a full pipe would block it."""
        assert self._process.stdout is not None
        for line in (lines := self._process.stdout):
            if line.startswith(_LISTENING):
                threading.Thread(target=_pass_on, args=[lines], daemon=True).start()
                return line.removeprefix(_LISTENING).strip()
            if line.startswith(_FAILED):
                raise UserError(
                    f"The {self._role} did not start: {json.loads(line[len(_FAILED) :])}"
                )
            _pass_on([line])
        raise UserError(f"The {self._role} did not start (exit status {self._process.wait()}).")

    def has_died(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def kill(self) -> None:
        """A worker has nothing to save, and may be frozen. vLLM's processes go with it."""
        was_killed, self._is_killed = self._is_killed, True
        if not was_killed:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def _pass_on(lines: Iterable[str]) -> None:
    for line in lines:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), line.encode(errors="replace"))


def is_child() -> bool:
    return bool(os.environ.get(_IS_CHILD))


def announce(address: str) -> None:
    print(_LISTENING + address, flush=True)


def tell_parent(error: Exception) -> bool:
    """False if this is no child."""
    if is_child():
        print(_FAILED + json.dumps(str(error)), flush=True)
    return is_child()


def receive_settings(kind: type[Settings]) -> Settings:
    """From now on it ends with its parent."""
    settings = kind.from_json(sys.stdin.readline())
    follow_parent()
    return settings
