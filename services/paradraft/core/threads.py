"""When threads get a core, and their say in when a process ends."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress


async def run_detached(work: Callable[[], None]) -> None:
    """Slow work that must not hold up the end, as `asyncio.to_thread` would."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    await asyncio.wrap_future(done)


def run_together(works: Sequence[Callable[[], object]], until: str = FIRST_EXCEPTION) -> None:
    """Each on a thread. After an error or Ctrl-C, the caller must make the others end."""
    threads = ThreadPoolExecutor(len(works))
    try:
        for done in wait(list(map(threads.submit, works)), return_when=until).done:
            done.result()
    finally:
        threads.shutdown(wait=False)


def follow_parent() -> None:
    """Ends this process, and any group that it leads, when its standard input closes."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def let_wakers_go_on() -> None:
    """For this thread. Linux would often give it the core of the verifier that woke it."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
