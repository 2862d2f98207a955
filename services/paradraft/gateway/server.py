"""Runs the gateway under uvicorn."""

import asyncio
import gc
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from paradraft.errors import UserError
from paradraft.gateway.app import Gateway, create_app
from paradraft.gateway.served_model import ServedModel
from paradraft.gateway.verifier_client import VerifierClient
from paradraft.rpc.transport import join_address

MAX_CONNECTIONS = 4096
SHUTDOWN_SECONDS = 2


class GatewayServer:
    """Claims its port first, so that a taken one fails before a model loads."""

    def __init__(self, model: ServedModel, *, host: str, port: int, api_key: str | None) -> None:
        self._model, self._host, self._port, self._api_key = model, host, port, api_key
        self._should_stop = False
        with self._explaining_failure():
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)

    def run(self, verifier_address: str, announce: Callable[[str], None]) -> None:
        """Serves until a signal arrives or another thread calls `stop`."""
        with self._explaining_failure():
            self._socket.listen()
        loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(self._serve(verifier_address, announce))

    def stop(self) -> None:
        self._should_stop = True

    async def _serve(self, verifier_address: str, announce: Callable[[str], None]) -> None:
        async def check_for_stop() -> None:
            server.should_exit |= self._should_stop

        verifier = VerifierClient(verifier_address, self._model.source)
        config = uvicorn.Config(
            create_app(Gateway(self._model, verifier), self._api_key),
            lifespan="off",
            log_config=None,
            log_level="warning",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
            callback_notify=check_for_stop,
            timeout_notify=0,
        )
        server = uvicorn.Server(config)
        gc.freeze()
        announce(f"http://{join_address(self._host, self._socket.getsockname()[1])}")
        try:
            await server.serve([self._socket])
        finally:
            await verifier.close()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:  # the second for a malformed host name
            address = join_address(self._host, self._port)
            raise UserError(
                f"Cannot listen on {address}: {error}. Choose another --port or --host."
            ) from error
