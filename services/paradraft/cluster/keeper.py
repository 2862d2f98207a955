"""Keeps one worker running."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Protocol

from paradraft.core.deployment import Role, WorkerState
from paradraft.core.errors import UserError
from paradraft.core.settings.services import WorkerSettings
from paradraft.rpc.probe import Probe

log = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
RESTART_SECONDS = 300.0  # and twice what its first start took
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


Launch = Callable[[WorkerSettings], Worker]


class Keeper:
    def __init__(
        self,
        role: Role,
        replica: int,
        launch: Launch,
        settings: Callable[[], WorkerSettings],
        on_restart: Callable[[Role], None] | None = None,
    ) -> None:
        """Without `on_restart` nobody would learn of another port, so it keeps to its first."""
        self.state = WorkerState(role, replica, "starting")
        self.is_failing = False  # to restart
        self._name = f"{role} of replica {replica}"
        self._launch, self._settings, self._on_restart = launch, settings, on_restart
        self._worker: Worker | None = None
        self._launched_with: WorkerSettings | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()  # so that none is launched after closing

    def start(self, seconds: float = threading.TIMEOUT_MAX) -> str:
        """Returns its address. Only a worker that has started once is restarted."""
        began = time.monotonic()
        worker, address = self._start(0, seconds)
        patience = RESTART_SECONDS + 2 * (time.monotonic() - began)
        threading.Thread(target=self._keep, args=(worker, address, patience), daemon=True).start()
        return address

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._worker:
                self._worker.kill()

    def _start(self, port: int, seconds: float) -> tuple[Worker, str]:
        with self._lock:
            if self._closed.is_set():
                raise UserError("The server is stopping.")
            self._launched_with = self._settings()
            worker = self._worker = self._launch(replace(self._launched_with, port=port))
        deadline = threading.Timer(seconds, worker.kill)
        deadline.daemon = True
        deadline.start()
        try:
            address = worker.wait_for_address()
        except BaseException:
            worker.kill()
            raise
        finally:
            deadline.cancel()
        self.state = WorkerState(*self.state[:2], "ready", worker.pid, worker.node, address)
        return worker, address

    def _keep(self, worker: Worker, address: str, patience: float) -> None:
        backoff = 0.0
        while not self._closed.is_set():
            began, fault = time.monotonic(), self._watch(worker, address)
            if self._closed.is_set():
                return
            log.warning("Restarting the %s (pid %s): %s.", self._name, worker.pid, fault)
            self.state = self.state._replace(state="starting", pid=None)
            worker.kill()
            if self._on_restart:
                self._on_restart(self.state.role)
            backoff = 0 if time.monotonic() - began > STEADY_SECONDS else _lengthen(backoff)
            port = int(address.rpartition(":")[2])  # where its clients will look first
            while not self._closed.wait(backoff):
                try:
                    worker, address = self._start(port, patience)
                    break
                except Exception as error:  # nothing else would ever try again
                    if self._closed.is_set():
                        return
                    is_bug = not isinstance(error, UserError | OSError)
                    log.error("The %s did not restart: %s", self._name, error, exc_info=is_bug)
                    self.is_failing, backoff = True, _lengthen(backoff)
                    if self._on_restart and "Cannot listen" in str(error):
                        port = 0
            self.is_failing = False

    def _watch(self, worker: Worker, address: str) -> str:
        with closing(Probe(self.state.role, address)) as probe:
            while not worker.has_died(PROBE_SECONDS):
                if self.state.role == "trainer" and self._settings() != self._launched_with:
                    return "its verifiers have moved"
                if fault := probe.find_fault():
                    return "it died" if worker.has_died(0.1) else f"it does not answer ({fault})"
        return "it died"


def _lengthen(backoff: float) -> float:
    return min(MAX_BACKOFF_SECONDS, max(0.5, 2 * backoff))
