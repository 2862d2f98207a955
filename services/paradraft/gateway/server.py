"""Runs the gateway under uvicorn."""

import asyncio
import gc
import ipaddress
import math
import signal
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from paradraft.core.deployment import Supervision
from paradraft.core.settings.services import GatewaySettings
from paradraft.core.threads import let_wakers_go_on
from paradraft.gateway.access import BrowserGuard
from paradraft.gateway.admin import Admin
from paradraft.gateway.app import Gateway, create_app
from paradraft.gateway.chores import persist
from paradraft.gateway.connections import KEEP_ALIVE_SECONDS, Connection
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.port import Port
from paradraft.gateway.promotion.promoter import Promoter
from paradraft.gateway.routing.discovery import Discovery
from paradraft.gateway.routing.fleet import Fleet
from paradraft.gateway.routing.swaps import Swaps
from paradraft.gateway.runner import Runner
from paradraft.learning.folder import Folder
from paradraft.models.source import ModelSource
from paradraft.rpc.security import check_client
from paradraft.text.served_model import ServedModel

SHUTDOWN_SECONDS = 2


class _DrainingServer(uvicorn.Server):
    """After SIGTERM it goes on listening, so that its probes answer while its requests finish."""

    def __init__(self, config: uvicorn.Config, runner: Runner, drain_seconds: float) -> None:
        super().__init__(config)
        self._runner, self._drain_seconds = runner, drain_seconds
        self._deadline = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig != signal.SIGTERM or self._runner.is_draining:
            super().handle_exit(sig, frame)
            return
        self._runner.is_draining = True
        self._deadline = time.monotonic() + self._drain_seconds

    async def on_tick(self, counter: int) -> bool:
        is_over = not self.server_state.tasks or time.monotonic() > self._deadline
        return await super().on_tick(counter) or (self._runner.is_draining and is_over)


class GatewayServer:
    def __init__(self, model: ModelSource, settings: GatewaySettings, port: Port) -> None:
        self._model = ServedModel(model, settings, has_one_party=settings.one_party)
        self._settings, self._port = settings, port
        check_client()
        self._learning = Folder(settings.learn) if settings.learn else None

    def run(
        self, discover: Discovery, supervision: Supervision | None, announce: Callable[[str], None]
    ) -> None:
        """Serves until a signal arrives."""
        self._port.listen()
        loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(self._serve(discover, supervision, announce))

    async def _serve(
        self, discover: Discovery, supervision: Supervision | None, announce: Callable[[str], None]
    ) -> None:
        model, settings = self._model, self._settings
        fleet = Fleet(model.source, discover, settings.failover_seconds)
        swaps = Swaps(fleet, supervision)
        promoter = Promoter(self._learning, fleet, swaps) if self._learning else None
        metrics = Metrics(model.names[0], fleet, supervision, promoter)
        runner = Runner(fleet, model.tokenizer, metrics, settings.max_concurrent_requests)
        gateway = Gateway(model, fleet, runner, metrics)
        admin = Admin(fleet, supervision, swaps, promoter, metrics)
        app = create_app(gateway, admin, settings.api_key, settings.admin_key)
        Connection.find_room()
        config = uvicorn.Config(
            BrowserGuard(app, self._host_names(), settings.allowed_origins),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        await fleet.start()
        works = {"Aligning drafters": swaps.keep_in_step}
        if promoter:
            await promoter.check()  # so that the first request meets the last promoted drafter
            works |= {"Promotion": promoter.run, "Expiry": promoter.folder.keep_expiring}
        chores = [asyncio.create_task(persist(name, work)) for name, work in works.items()]
        gc.freeze()
        let_wakers_go_on()
        announce(self._port.url)
        try:
            await _DrainingServer(config, runner, settings.drain_seconds).serve([self._port.socket])
        finally:
            for chore in chores:
                chore.cancel()
            await fleet.close()

    def _host_names(self) -> list[str]:
        """A server for a network has names that it cannot know. Its key then keeps pages out."""
        settings, address = self._settings, ipaddress.ip_address(self._port.socket.getsockname()[0])
        is_open = settings.api_key and not address.is_loopback and not settings.allowed_hosts
        return ["*"] if is_open else [settings.host, *settings.allowed_hosts]
