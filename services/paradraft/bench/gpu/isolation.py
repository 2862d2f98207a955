"""Runs work in another process, since a GPU's error lasts as long as the process that met it."""

import gc
import logging
import multiprocessing
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Self

import psutil

from paradraft.core.errors import UserError


class Outcome(NamedTuple):
    result: str | None = None
    failure: str = ""


class Isolated:
    """The process is replaced after any failure."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, work: Callable[[], str | None], seconds: float) -> Outcome:
        if seconds <= 0:
            return Outcome(failure="no time was left")
        process, pipe = self._child = self._child or spawn(_serve)
        try:
            pipe.send(work)
            is_done = pipe.poll(seconds)
            outcome = pipe.recv() if is_done else Outcome(failure=f"it took over {seconds:.0f} s")
        except (EOFError, ConnectionError):
            process.join()
            outcome = Outcome(failure=f"its process ended with status {process.exitcode}")
        if outcome.failure:
            self._stop()
        return outcome

    def _stop(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            if process.is_alive():
                for helper in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        helper.kill()
                process.kill()
            process.join()
            pipe.close()


def spawn(target: Callable[[Connection], object]) -> tuple[BaseProcess, Connection]:
    """A new process, and our end of the pipe that it is given."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(parent: Connection) -> None:
    logging.basicConfig()
    while True:
        work = parent.recv()
        try:
            outcome = Outcome(work())
        except UserError as error:
            outcome = Outcome(failure=str(error))
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(failure=repr(error))
        gc.collect()  # the next work needs the device's memory
        parent.send(outcome)
