"""`paradraft gateway`, `verifier`, `drafter` and `trainer`: one service in this process."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import get_args

from paradraft.cli.command import Command
from paradraft.cluster import child
from paradraft.core import logs
from paradraft.core.deployment import WORKER_ENVIRONMENT, Role
from paradraft.core.errors import UserError
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting
from paradraft.core.settings.services import (
    DrafterSettings,
    GatewaySettings,
    TrainerSettings,
    VerifierSettings,
    WorkerSettings,
)
from paradraft.gateway.port import Port
from paradraft.models import open_model
from paradraft.runtime.workers import run_drafter, run_verifier


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(Settings):
    role: Role = setting(
        MISSING, ", ".join(get_args(Role)), values.one_of(*get_args(Role)), "ROLE", "positional"
    )
    address: str = setting(MISSING, "where it listens", metavar="HOST:PORT", form="positional")


def run_worker(settings: WorkerSettings, announce: Callable[[str], None] = child.announce) -> None:
    """In this process, from any thread."""
    from paradraft.rpc.security import check_host

    logs.set_up(settings.role)
    os.environ.update(WORKER_ENVIRONMENT)
    check_host(settings.host)
    if isinstance(settings, VerifierSettings):
        run_verifier(settings, announce)
    elif isinstance(settings, DrafterSettings):
        run_drafter(settings, announce)
    else:
        from paradraft.training.online.worker import serve

        asyncio.run(serve(settings, announce))


def _run_gateway(settings: GatewaySettings) -> None:
    from paradraft.gateway.routing.discovery import ByName
    from paradraft.gateway.server import GatewayServer
    from paradraft.learning.folder import holding_folder

    with holding_folder(settings.learn, alone=False):
        gateway = GatewayServer(
            open_model(settings.model), settings, Port(settings.host, settings.port)
        )
        gateway.run(ByName(settings.verifier_address), None, child.announce)


def _probe(settings: ProbeSettings) -> None:
    from paradraft.rpc.probe import Probe

    if fault := Probe(settings.role, settings.address).find_fault():
        raise UserError(f"The {settings.role} at {settings.address} does not answer ({fault}).")


COMMANDS = {
    "gateway": Command(
        "run only the HTTP gateway",
        GatewaySettings,
        _run_gateway,
        ["--verifier-address 127.0.0.1:50051"],
        is_service=True,
    ),
    "verifier": Command(
        "run only the verifier worker",
        VerifierSettings,
        run_worker,
        ["--drafter-address 127.0.0.1:50052"],
        is_service=True,
    ),
    "drafter": Command(
        "run only the drafter worker",
        DrafterSettings,
        run_worker,
        ["MODEL --drafter my-drafter"],
        is_service=True,
    ),
    "trainer": Command(
        "run only the trainer of --learn",
        TrainerSettings,
        run_worker,
        ["--learn learned"],
        is_service=True,
    ),
    "probe": Command(
        "exit with 0 if a worker answers",
        ProbeSettings,
        _probe,
        ["verifier 127.0.0.1:50051"],
        reads_variables=False,
    ),
}
