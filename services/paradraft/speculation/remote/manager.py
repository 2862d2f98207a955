"""Holds a verifier's line to its drafter worker, and changes drafters under live streams."""

import threading
from collections.abc import Callable
from functools import partial

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.speculation.speculator import SpeculationStatus

BetweenSteps = Callable[[Callable[[], None]], None]  # runs it while no step does, and waits
Install = Callable[[RemoteDrafter | None, bool], None]  # the flag is for lookup


class DrafterManager:
    def __init__(
        self, dial: Callable[[str], RemoteDrafter], install: Install, address: str, *, lookup: bool
    ) -> None:
        self._dial, self._install, self._has_lookup = dial, install, lookup
        self._choice = DrafterChoice("" if address else "lookup" if lookup else "none", 0, address)
        self._lock = threading.Lock()
        self._earlier_misses = 0
        self._drafter = dial(address) if address else None
        if self._drafter:
            self._drafter.connect()
        install(self._drafter, lookup)

    def switch(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        """After a UserError, an OverloadedError or a ConnectionError the old drafter goes on."""
        with self._lock:
            choice = choice._replace(address=choice.address or self._choice.address)
            old, new = self._drafter, self._load(choice) if choice.is_neural else None
            use_lookup = self._has_lookup if new else choice.source == "lookup"
            between_steps(partial(self._install, new, use_lookup))
            self._drafter, self._choice = new, choice
            if old:
                self._earlier_misses += old.num_misses
                old.close()
            if new:
                new.connect(may_refuse=False)  # too late for that: it must go on probing

    def complete(self, status: SpeculationStatus) -> SpeculationStatus:
        drafter, choice = self._drafter, self._choice
        if drafter and (worker := drafter.worker):
            choice = DrafterChoice(worker.source, worker.version, choice.address)
            status = status._replace(drafter_pid=worker.pid, drafter_node=worker.node)
        misses = self._earlier_misses + (drafter.num_misses if drafter else 0)
        return status._replace(drafter_misses=misses, choice=choice)

    def close(self) -> None:
        if self._drafter:
            self._drafter.close()

    def _load(self, choice: DrafterChoice) -> RemoteDrafter:
        if not choice.address:
            raise UserError("The verifier has no drafter worker. Start it with --drafter-address.")
        drafter = self._dial(choice.address)
        try:
            drafter.load(choice)
        except BaseException:
            drafter.close()
            raise
        return drafter
