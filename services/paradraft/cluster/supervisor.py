"""Starts the replicas' workers and any trainer, and restarts them with the current drafter."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED
from functools import partial

from paradraft.cluster.keeper import Keeper, Launch
from paradraft.cluster.layout import Layout
from paradraft.core.deployment import MAX_SWAP_SECONDS, DrafterChoice, Role, WorkerState
from paradraft.core.errors import UserError
from paradraft.core.settings.services import WorkerSettings
from paradraft.core.threads import run_together
from paradraft.rpc.probe import introduce_drafter


class Supervisor:
    def __init__(self, sites: Sequence[Launch], layout: Layout, source: str) -> None:
        """Each site launches one replica's workers, on one machine."""
        self.restarts: dict[Role, int] = {"verifier": 0, "drafter": 0}
        self._sites = sites
        self._layout = layout
        self._choice = DrafterChoice(source)
        self._keepers: dict[tuple[int, Role], Keeper] = {}
        self._starting: set[Keeper] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def source(self) -> str:
        return self._choice.source

    def start(self) -> None:
        run_together([partial(self._start_replica, n) for n in range(len(self._sites))])
        if self._layout.settings.has_trainer:
            self.restarts["trainer"] = 0
            self._start(0, "trainer", self._trainer_settings, threading.TIMEOUT_MAX)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            keepers = [*self._keepers.values(), *self._starting]
        for keeper in keepers:
            keeper.close()

    def workers(self) -> list[WorkerState]:
        return [keeper.state for _, keeper in sorted(self._keepers.copy().items())]

    def provide_drafters(self, choice: DrafterChoice) -> None:
        start = partial(self._start_drafter, choice, MAX_SWAP_SECONDS)
        run_together([partial(start, n) for n in range(len(self._sites))], until=ALL_COMPLETED)

    def remember(self, choice: DrafterChoice) -> None:
        self._choice = choice
        for replica in range(0 if choice.is_neural else len(self._sites)):
            if keeper := self._keepers.pop((replica, "drafter"), None):
                threading.Thread(target=keeper.close, daemon=True).start()

    def _start_replica(self, replica: int) -> None:
        def settings() -> WorkerSettings:
            drafter = self._keepers.get((replica, "drafter"))
            address = drafter.state.address if drafter else None
            return self._layout.for_verifier(self._choice._replace(address=address or ""))

        start_drafter = partial(self._start_drafter, self._choice, threading.TIMEOUT_MAX, replica)
        start_verifier = partial(self._start, replica, "verifier", settings, threading.TIMEOUT_MAX)
        if self._layout.starts_drafter_first:
            start_drafter()
            start_verifier()
            return
        run_together([start_drafter, start_verifier])
        if drafter := self._keepers.get((replica, "drafter")):
            verifier, choice = self._keepers[replica, "verifier"].state, self._choice
            introduce_drafter(
                str(verifier.address), choice._replace(address=str(drafter.state.address))
            )

    def _trainer_settings(self) -> WorkerSettings:
        """It runs beside the first replica, and gives way to all on that node."""
        verifiers = [one for one in self.workers() if one.role == "verifier"]
        near = [one.address for one in verifiers if one.address and one.node == verifiers[0].node]
        return self._layout.for_trainer(near)

    def _start_drafter(self, first: DrafterChoice, seconds: float, replica: int) -> None:
        def settings() -> WorkerSettings:
            is_current = self._choice.is_neural and self._choice.version >= first.version
            return self._layout.for_drafter(self._choice if is_current else first)

        old = self._keepers.get((replica, "drafter"))
        if self._layout.needs_drafter_worker(first) and (not old or old.is_failing):
            self._start(replica, "drafter", settings, seconds)
            if old:
                old.close()

    def _start(
        self, replica: int, role: Role, settings: Callable[[], WorkerSettings], seconds: float
    ) -> None:
        keeper = Keeper(role, replica, self._sites[replica], settings, self._count_restart)
        with self._lock:
            if self._is_closed:
                raise UserError("The server is stopping.")
            self._starting.add(keeper)
        try:
            keeper.start(seconds)
            with self._lock:
                self._keepers[replica, role] = keeper
        finally:
            with self._lock:
                self._starting.remove(keeper)

    def _count_restart(self, role: Role) -> None:
        with self._lock:
            self.restarts[role] += 1
