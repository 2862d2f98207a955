"""Keeps one worker running."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Protocol

from paradraft.deployment import Role, WorkerState
from paradraft.errors import UserError
from paradraft.rpc.probe import Probe

log = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
STEADY_SECONDS = 5.0  # a worker that lived so long is restarted at once


class Worker(Protocol):
    @property
    def pid(self) -> int | None: ...

    @property
    def node(self) -> str | None: ...

    def wait_for_address(self) -> str:
        """A failed start is a UserError."""

    def has_died(self, seconds: float) -> bool:
        """Waits so long for it."""

    def kill(self) -> None: ...


Launch = Callable[[Role, Sequence[str]], Worker]


class Keeper:
    def __init__(
        self,
        role: Role,
        replica: int,
        launch: Launch,
        arguments: Callable[[], Sequence[str]],
        count_restart: Callable[[Role], None],
    ) -> None:
        self.state = WorkerState(role, replica, "starting")
        self._name = f"{role} of replica {replica}"
        self._launch, self._arguments, self._count_restart = launch, arguments, count_restart
        self._worker: Worker | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()  # so that none is launched after closing

    def start(self) -> str:
        """Returns its address. Only a worker that has started once is restarted."""
        worker, address = self._start(port=0)
        threading.Thread(target=self._keep, args=(worker, address), daemon=True).start()
        return address

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._worker:
                self._worker.kill()

    def _start(self, port: int | str) -> tuple[Worker, str]:
        with self._lock:
            if self._closed.is_set():
                raise UserError("The server is stopping.")
            arguments = [f"--port={port}", *self._arguments()]
            worker = self._worker = self._launch(self.state.role, arguments)
        address = worker.wait_for_address()
        self.state = WorkerState(*self.state[:2], "ready", worker.pid, worker.node, address)
        return worker, address

    def _keep(self, worker: Worker, address: str) -> None:
        backoff = 0.0
        while True:
            began, fault = time.monotonic(), self._watch(worker, address)
            if self._closed.is_set():
                return
            log.warning("Restarting the %s (pid %s): %s.", self._name, worker.pid, fault)
            self.state = self.state._replace(state="starting", pid=None)
            self._count_restart(self.state.role)
            backoff = 0 if time.monotonic() - began > STEADY_SECONDS else _lengthen(backoff)
            port = address.rpartition(":")[2]  # where its clients will look first
            while True:
                if self._worker:
                    self._worker.kill()
                if self._closed.wait(backoff):
                    return
                try:
                    worker, address = self._start(port)
                    break
                except (UserError, OSError) as error:
                    if not self._closed.is_set():
                        log.error("The %s did not restart: %s", self._name, error)
                    backoff, port = _lengthen(backoff), "0"

    def _watch(self, worker: Worker, address: str) -> str:
        with closing(Probe(self.state.role, address)) as probe:
            while not worker.has_died(PROBE_SECONDS):
                if fault := probe.find_fault():
                    return "it died" if worker.has_died(0.1) else f"it does not answer ({fault})"
        return "it died"


def _lengthen(backoff: float) -> float:
    return min(MAX_BACKOFF_SECONDS, max(0.5, 2 * backoff))
