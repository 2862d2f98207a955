"""Starts each replica's verifier and drafter, and restarts them with the current drafter."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

from paradraft.cluster.keeper import Keeper, Launch
from paradraft.deployment import DrafterChoice, Role, WorkerState
from paradraft.errors import UserError


class Commands(Protocol):
    """The workers' arguments."""

    @property
    def has_drafter_worker(self) -> bool: ...

    def for_drafter(self, choice: DrafterChoice) -> list[str]: ...

    def for_verifier(self, choice: DrafterChoice) -> list[str]: ...


class Supervisor:
    def __init__(self, sites: Sequence[Launch], commands: Commands, source: str) -> None:
        """Each site launches one replica's workers, on one machine."""
        self.restarts: dict[Role, int] = {"verifier": 0, "drafter": 0}
        self._sites = sites
        self._commands = commands
        self._choice = DrafterChoice(source)
        self._keepers: dict[tuple[int, Role], Keeper] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        self._for_each_replica(self._start_replica)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for keeper in list(self._keepers.values()):
            keeper.close()

    def workers(self) -> list[WorkerState]:
        return [keeper.state for _, keeper in sorted(self._keepers.copy().items())]

    def provide_drafters(self, choice: DrafterChoice) -> None:
        self._for_each_replica(lambda replica: self._start_drafter(replica, choice))

    def remember(self, choice: DrafterChoice) -> None:
        self._choice = choice
        for replica in range(0 if choice.is_neural else len(self._sites)):
            if keeper := self._keepers.pop((replica, "drafter"), None):
                threading.Thread(target=keeper.close, daemon=True).start()

    def _start_replica(self, replica: int) -> None:
        def arguments() -> list[str]:
            drafter = self._keepers.get((replica, "drafter"))
            address = drafter.state.address if drafter else None
            return self._commands.for_verifier(self._choice._replace(address=address or ""))

        self._start_drafter(replica, self._choice)
        self._start(replica, "verifier", arguments)

    def _start_drafter(self, replica: int, first: DrafterChoice) -> None:
        def arguments() -> list[str]:
            is_current = self._choice.is_neural and self._choice.version >= first.version
            return self._commands.for_drafter(self._choice if is_current else first)

        is_needed = first.is_neural and self._commands.has_drafter_worker
        if is_needed and (replica, "drafter") not in self._keepers:
            self._start(replica, "drafter", arguments)

    def _start(self, replica: int, role: Role, arguments: Callable[[], list[str]]) -> None:
        keeper = Keeper(role, replica, self._sites[replica], arguments, self._count_restart)
        with self._lock:
            if self._is_closed:
                raise UserError("The server is stopping.")
            self._keepers[replica, role] = keeper
        keeper.start()

    def _for_each_replica(self, work: Callable[[int], None]) -> None:
        threads = ThreadPoolExecutor(len(self._sites))
        try:
            for done in as_completed([threads.submit(work, n) for n in range(len(self._sites))]):
                done.result()
        finally:
            threads.shutdown(wait=False)  # the others end when their workers are killed

    def _count_restart(self, role: Role) -> None:
        with self._lock:
            self.restarts[role] += 1
