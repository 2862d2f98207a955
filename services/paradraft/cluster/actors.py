"""Workers as Ray actors. Ray places, starts and ends them, and carries none of their traffic."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paradraft.cluster.ray_cluster import OUTPUT_VARIABLE
from paradraft.core.deployment import Role
from paradraft.core.errors import UserError
from paradraft.core.settings.services import WorkerSettings

log = logging.getLogger(__name__)

PLACEMENT_SECONDS = 300  # time for a cluster to add a node
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

Run = Callable[[WorkerSettings, Callable[[str], None]], None]  # and whom to tell its address


class Place(NamedTuple):
    pid: int
    node: str
    gpus: Mapping[str, str]  # as variables of the environment


class WorkerActor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        if path := os.environ.get(OUTPUT_VARIABLE):
            with Path(path).open("wb") as pipe:
                os.dup2(pipe.fileno(), 1)
                os.dup2(pipe.fileno(), 2)

    def place(self) -> Place:
        gpus = {_VISIBLE_GPUS: os.environ[_VISIBLE_GPUS]} if _VISIBLE_GPUS in os.environ else {}
        return Place(os.getpid(), ray.util.get_node_ip_address(), gpus)

    def start(self, run: Run, settings: WorkerSettings, gpus: Mapping[str, str]) -> tuple[str, str]:
        """Its address, or else why it did not start. It then runs until the actor ends."""
        os.environ.update(gpus)
        started: Future[tuple[str, str]] = Future()

        def work() -> None:
            try:
                run(settings, lambda address: started.set_result((address, "")))
            except BaseException as error:
                if not isinstance(error, UserError | OSError) or started.done():
                    log.exception("The %s failed.", settings.role)
                if not started.done():
                    started.set_result(("", str(error)))
                    return
            os._exit(1)

        threading.Thread(target=work, daemon=True).start()
        return started.result()

    def live(self) -> None:
        threading.Event().wait()


class Site:
    """One replica's share of one node. The verifier holds it, and the others use it in turn."""

    def __init__(
        self, run: Run, resources: dict[str, float], environment: Mapping[str, str]
    ) -> None:
        self.group = placement_group([resources])
        self.run = run
        self._resources, self._environment = resources, environment
        self._gpus: Mapping[str, str] | None = None
        self._first_verifier: Any = None
        self._first_place: Any = None

    def __call__(self, settings: WorkerSettings) -> "ActorWorker":
        if (role := settings.role) == "verifier":
            actor, self._first_verifier = self._first_verifier or self._create(role), None
        else:
            actor = self._create(role)
        return ActorWorker(self, actor, settings)

    def wait_for_room(self) -> None:
        if not self.group.wait(PLACEMENT_SECONDS):
            raise UserError(f"The Ray cluster has no node with {self._resources} to spare.")
        self._first_verifier = actor = self._create("verifier")
        self._first_place = actor.place.remote()

    def gpus_for(self, role: str, place: Place) -> Mapping[str, str]:
        """All workers see the GPUs that Ray gave the verifier, which `cuda:N` then counts."""
        if role == "verifier":
            self._gpus = place.gpus
        elif self._gpus is None:
            self._gpus = ray.get(self._first_place).gpus
        return self._gpus

    def _create(self, role: Role) -> Any:
        held = self._resources if role == "verifier" else {}
        kind: Any = ray.remote(type(role.title(), (WorkerActor,), {}))  # the name that `ps` shows
        return kind.options(
            num_cpus=held.get("CPU", 0),
            num_gpus=held.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, 0),
        ).remote(self._environment)


class ActorWorker:
    def __init__(self, site: Site, actor: Any, settings: WorkerSettings) -> None:
        self.pid: int | None = None
        self.node: str | None = None
        self._site, self._actor, self._settings = site, actor, settings
        self._life: Any = None

    def wait_for_address(self) -> str:
        role = self._settings.role
        try:
            place = ray.get(self._actor.place.remote())
            self.pid, self.node = place.pid, place.node
            settings = replace(self._settings, host=place.node)  # the gateway's node probes it
            start = self._actor.start.remote(
                self._site.run, settings, self._site.gpus_for(role, place)
            )
            address, failure = ray.get(start)
        except RayError as error:
            address, failure = "", str(error) if isinstance(error, RayTaskError) else "it died."
        if not address:
            raise UserError(f"The {role} did not start: {failure}")
        self._life = self._actor.live.remote()
        return address

    def has_died(self, seconds: float) -> bool:
        try:
            ray.get(self._life, timeout=seconds)
        except RayError as error:
            return not isinstance(error, GetTimeoutError)
        return True

    def kill(self) -> None:
        ray.kill(self._actor)


@contextmanager
def reserved_sites(
    run: Run, shares: Sequence[dict[str, float]], environment: Mapping[str, str]
) -> Iterator[list[Site]]:
    sites = [Site(run, resources, environment) for resources in shares]
    try:
        for site in sites:
            site.wait_for_room()
        yield sites
    finally:
        for site in sites:
            with suppress(RayError):
                remove_placement_group(site.group)


def list_nodes() -> list[dict[str, float]]:
    """The resources of each one that can run a verifier. A new cluster may have only its head."""
    for _ in range(PLACEMENT_SECONDS):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if able := [resources for resources in nodes if resources.get("CPU")]:
            return able
        time.sleep(1)
    raise UserError("The Ray cluster has no node with a CPU.")
