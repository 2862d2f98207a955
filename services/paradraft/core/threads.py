"""Slow work that must not hold up the end of a process, as `asyncio.to_thread` would."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def run_detached(work: Callable[[], None]) -> None:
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
