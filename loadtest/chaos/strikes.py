"""Kills and freezes workers, and follows each until its place is filled again."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import psutil

from loadtest.chaos.admin import PATIENCE_SECONDS, POLL_SECONDS, Admin, Worker, comes_true
from loadtest.chaos.schedule import Fault

BUSY_PATIENCE_SECONDS = 2
SIGNAL_SECONDS = 5


@dataclass
class Strike:
    fault: Fault
    worker: Worker
    process: psutil.Process
    began: float
    was_busy: bool
    has_landed: bool = False
    released: float = math.inf  # when the process was thawed, or was gone
    recovered: float = math.inf

    @property
    def is_drafter_kill(self) -> bool:
        return (self.fault.action, self.fault.subject) == ("kill", "drafter")


class Striker:
    def __init__(self, admin: Admin, server: psutil.Process, random: Random) -> None:
        self.strikes: list[Strike] = []
        self._admin = admin
        self._server = server
        self._random = random

    def aim(self, fault: Fault) -> Strike | None:
        """At a ready worker of the fault's role, and if possible at one that has requests."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < PATIENCE_SECONDS:
            running = self._admin.metric("vllm:num_requests_running")
            targets = self._targets(fault)
            busy = [worker for worker in targets if running.get(worker.replica)]
            if busy or (targets and waited > BUSY_PATIENCE_SECONDS):
                worker = self._random.choice(busy or targets)
                with suppress(psutil.NoSuchProcess):
                    process = self._descendant(worker)
                    self.strikes.append(
                        Strike(fault, worker, process, time.monotonic(), bool(busy))
                    )
                    return self.strikes[-1]
            time.sleep(POLL_SECONDS)
        return None

    def carry_out(self, strike: Strike) -> None:
        process, action = strike.process, strike.fault.action
        with suppress(psutil.NoSuchProcess):
            if action == "kill":
                process.kill()
                strike.has_landed = comes_true(lambda: is_gone(process), SIGNAL_SECONDS)
            else:
                process.suspend()
                strike.has_landed = comes_true(
                    lambda: process.status() == psutil.STATUS_STOPPED, SIGNAL_SECONDS
                )
            if action == "pause":
                time.sleep(strike.fault.pause_seconds)
                process.resume()
        if action == "pause" or comes_true(lambda: is_gone(process), PATIENCE_SECONDS):
            strike.released = time.monotonic()
            if comes_true(lambda: self._has_recovered(strike.worker), PATIENCE_SECONDS):
                strike.recovered = time.monotonic()

    def _targets(self, fault: Fault) -> list[Worker]:
        """A drafter's kill has its replica to itself, or its recovery could not be timed."""
        workers = self._admin.workers()
        ongoing = [strike for strike in self.strikes if strike.recovered == math.inf]
        spared = {strike.worker.replica for strike in ongoing if strike.is_drafter_kill}
        if (fault.action, fault.subject) == ("kill", "drafter"):
            spared |= {strike.worker.replica for strike in ongoing}
            spared |= {worker.replica for worker in workers if worker.state != "ready"}
        struck = {strike.worker.pid for strike in ongoing}
        return [
            worker
            for worker in workers
            if (worker.role, worker.state) == (fault.subject, "ready")
            and worker.replica not in spared
            and worker.pid not in struck
        ]

    def _descendant(self, worker: Worker) -> psutil.Process:
        process = psutil.Process(worker.pid)
        if is_gone(process):
            raise psutil.NoSuchProcess(process.pid)
        if self._server not in process.parents():
            raise RuntimeError(f"{worker} does not descend from the server, so it is left alone.")
        return process

    def _has_recovered(self, struck: Worker) -> bool:
        """The server may not have noticed yet, so its word counts only for a live process."""
        is_ready = any(
            (worker.role, worker.replica, worker.state) == (struck.role, struck.replica, "ready")
            and _is_alive(worker)
            for worker in self._admin.workers()
        )
        gauge = "drafter_available" if struck.role == "drafter" else "replica_ready"
        return is_ready and self._admin.metric(f"paradraft:{gauge}").get(struck.replica) == 1


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_alive(worker: Worker) -> bool:
    try:
        return worker.pid is not None and not is_gone(psutil.Process(worker.pid))
    except psutil.NoSuchProcess:
        return False
