"""Makes a candidate in a process of its own. Both ends of the tie are here.

A signal stops that process in the middle of any product, and its memory goes when it ends.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys

from pydantic import TypeAdapter, ValidationError

from paradraft.core import logs
from paradraft.core.errors import UserError
from paradraft.core.threads import follow_parent
from paradraft.training.online.attempt import Attempt, Outcome

NICENESS = 10

_ATTEMPT = TypeAdapter(Attempt)
_REPLY: TypeAdapter[Outcome | str] = TypeAdapter(Outcome | str)  # or why it failed
_PR_SET_PDEATHSIG = 1


class CandidateProcess:
    """Not asyncio's subprocess, since uvloop, which Ray installs, cannot start one like this."""

    def __init__(self, attempt: Attempt) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, _ATTEMPT.dump_json(attempt).decode()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # the system hangs up on a stopped group when its parent dies
            umask=0o077,
        )

    def pause(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    async def outcome(self) -> Outcome:
        assert self._process.stdout is not None
        printed = await asyncio.to_thread(self._process.stdout.read)
        try:
            reply = _REPLY.validate_json(printed.strip().rpartition(b"\n")[2])
        except ValidationError:
            reply = f"Its process ended with status {await asyncio.to_thread(self._process.wait)}."
        if isinstance(reply, str):
            raise UserError(reply)
        return reply


def _main() -> None:
    follow_parent()
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # no thread runs while it is stopped
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(NICENESS)
    logs.set_up("trainer")
    from paradraft.training.online.candidate import make_candidate

    reply: Outcome | str
    try:
        reply = make_candidate(_ATTEMPT.validate_json(sys.argv[1]))
    except (UserError, OSError) as error:
        reply = str(error)
    print(_REPLY.dump_json(reply).decode(), flush=True)


if __name__ == "__main__":
    _main()
