"""What the gateway, the workers and their supervisor tell one another about themselves."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

Role = Literal["verifier", "drafter", "trainer"]

WITHOUT_NETWORK = ("lookup", "none")
SELF = "self"  # the model drafts for itself, from a 4-bit copy
MTP = "mtp"  # the head for that purpose among the model's own weights
MAX_SWAP_SECONDS = 600.0  # with a download
# The two workers take turns on the same cores. torch reads this when it is imported.
WORKER_ENVIRONMENT = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}


class DrafterChoice(NamedTuple):
    source: str  # as for --drafter
    version: int = 0  # each swap raises it
    address: str = ""  # of the worker that runs it. Empty leaves the last one

    @property
    def is_neural(self) -> bool:
        return self.source not in WITHOUT_NETWORK


class WorkerState(NamedTuple):
    role: Role
    replica: int
    state: Literal["starting", "ready", "unavailable"]
    pid: int | None = None
    node: str | None = None
    address: str | None = None


class Supervision(Protocol):
    """What the gateway of `paradraft serve` knows of those who restart its workers."""

    @property
    def restarts(self) -> Mapping[Role, int]: ...

    def workers(self) -> list[WorkerState]: ...

    def provide_drafters(self, choice: DrafterChoice) -> None:
        """Blocks until each replica whose drafter worker is missing, or cannot restart, has one."""

    def remember(self, choice: DrafterChoice) -> None:
        """For workers that restart. Drafter workers that it does not need are ended."""
