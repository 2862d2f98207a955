"""`paradraft serve`, the gateway with its workers, and `paradraft replica`, those without it."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from paradraft.cli.command import Command
from paradraft.cli.services import run_worker
from paradraft.cluster.child import Child
from paradraft.cluster.layout import Layout
from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.settings.services import GatewaySettings, ReplicaSettings, ServeSettings
from paradraft.core.threads import run_together
from paradraft.gateway.port import Port
from paradraft.gateway.routing.discovery import supervised
from paradraft.models import open_model
from paradraft.models.draft_models import is_untrainable
from paradraft.runtime.default_drafter import choose_drafter

if TYPE_CHECKING:
    from paradraft.gateway.server import GatewayServer

log = logging.getLogger(__name__)


def _choose_drafter(settings: ReplicaSettings) -> str:
    if settings.engine == "vllm":  # before the choice downloads a GGUF
        from paradraft.verifier.vllm.options import check_model

        check_model(settings.model)
    source = choose_drafter(settings)
    settings.check_drafter(source)
    if settings.learn and is_untrainable(source):
        raise UserError(
            f"--learn cannot train {source}, which is a language model or part of one. "
            "Leave out --drafter, and it trains a drafter of its own."
        )
    return source


def _serve(settings: ServeSettings) -> None:
    source = _choose_drafter(settings)
    if settings.chat_template or settings.tool_call_parser:  # a slip need not wait for the workers
        from paradraft.text.served_model import ServedModel

        ServedModel(open_model(settings.model), settings)
    if settings.dry_run:
        from paradraft.runtime.dry_run import dry_run

        dry_run(settings, open_model(settings.model, settings.lora), source)
        return
    from paradraft.cluster.sites import open_sites
    from paradraft.cluster.supervisor import Supervisor

    def prepare_gateway() -> None:
        from paradraft.gateway.server import GatewayServer

        gateways.append(GatewayServer(model, settings.narrow(GatewaySettings), port))

    def announce(url: str) -> None:
        print(f"Serving {settings.model} at {url}/v1 (drafter: {supervisor.source})", flush=True)

    gateways: list[GatewayServer] = []
    port, model = Port(settings.host, settings.port), open_model(settings.model, settings.lora)
    with ExitStack() as stack:
        if settings.learn:
            from paradraft.learning.folder import holding_folder

            stack.enter_context(holding_folder(settings.learn, alone=True))
        sites, layout = stack.enter_context(open_sites(settings, run_worker))
        supervisor = stack.enter_context(closing(Supervisor(sites, layout, source)))
        log.info("Starting the workers, with the drafter %s.", source)
        run_together([supervisor.start, prepare_gateway])
        gateways[0].run(supervised(supervisor), supervisor, announce)


def _run_replica(settings: ReplicaSettings) -> None:
    from paradraft.cluster.keeper import Keeper
    from paradraft.learning.folder import holding_folder
    from paradraft.rpc.security import check_host

    choice = DrafterChoice(_choose_drafter(settings))
    layout = Layout.for_this_machine(settings)
    check_host(settings.host)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with holding_folder(settings.learn, alone=False), ExitStack() as stack:
        if layout.needs_drafter_worker(choice):
            drafter = layout.for_drafter(choice)
            keeper = stack.enter_context(closing(Keeper("drafter", 0, Child, lambda: drafter)))
            choice = choice._replace(address=keeper.start())
        run_worker(replace(layout.for_verifier(choice), host=settings.host, port=settings.port))


SERVE = Command(
    "serve a model through OpenAI's API",
    ServeSettings,
    _serve,
    [
        "",
        "HuggingFaceTB/SmolLM3-3B --max-model-len 8192 --api-key secret",
        "Qwen/Qwen3-8B --engine vllm --drafter RedHatAI/Qwen3-8B-speculator.peagle",
    ],
    is_service=True,
)
REPLICA = Command(
    "run a verifier with its drafter, and no gateway",
    ReplicaSettings,
    _run_replica,
    ["MODEL --drafter my-drafter --port 50051"],
    is_service=True,
)
