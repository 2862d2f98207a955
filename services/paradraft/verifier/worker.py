"""The verifier's gRPC service."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc

from paradraft.core.deployment import DrafterChoice
from paradraft.core.durations import Durations
from paradraft.core.errors import OverloadedError, UserError
from paradraft.core.settings.services import VerifierSettings
from paradraft.core.threads import run_detached
from paradraft.models.source import ModelSource
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.local_stream import Hurry, StreamServer, status_of
from paradraft.rpc.messages import decode_request, encode_output
from paradraft.rpc.security import AsyncTokenCheck, listen
from paradraft.rpc.transport import SERVER_OPTIONS
from paradraft.verifier.engine_thread import EngineThread
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.interface import Engine

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0  # also long enough for gateways to learn of a drain
UNREADY_SHARE = 0.25  # of the time after which a step is given up

Call = grpc.aio.ServicerContext[Any, Any]


class VerifierService(verifier_pb2_grpc.VerifierServicer):
    def __init__(
        self, model: ModelSource, thread: EngineThread, settings: VerifierSettings
    ) -> None:
        self.streams = StreamServer(self._generate)
        self._model, self._adapter = model.name, model.adapter.digest if model.adapter else ""
        self._thread = thread
        self._settings = settings
        self._instance = secrets.randbits(64)
        self._drain: tuple[float, float] | None = None  # its earliest and latest end

    def begin_drain(self, seconds: float) -> None:
        log.info("Draining %d requests, for up to %g s.", self._thread.num_open, seconds)
        now = time.monotonic()
        self._drain = self._drain or (now + min(WATCH_SECONDS, seconds), now + seconds)

    @property
    def has_drained(self) -> bool:
        return bool(self._drain and time.monotonic() > self._drain[self._thread.is_busy])

    async def Describe(
        self, request: verifier_pb2.DescribeRequest, context: Call
    ) -> verifier_pb2.DescribeResponse:
        engine = self._thread.engine
        return verifier_pb2.DescribeResponse(
            model=self._model,
            adapter=self._adapter,
            quantization=self._settings.quantization or "",
            kv_cache_dtype=self._settings.kv_cache_dtype.removeprefix("auto"),
            max_model_len=engine.max_model_len,
            vocab_size=engine.vocab_size,
            is_bit_exact=engine.is_bit_exact,
            engine=engine.name,
            pid=os.getpid(),
            node=socket.gethostname(),
            shortcut=self.streams.shortcut,
        )

    async def Generate(
        self, request: verifier_pb2.GenerateRequest, context: Call
    ) -> AsyncIterator[verifier_pb2.GenerateResponse]:
        try:
            async with aclosing(self._generate(request)) as responses:
                async for response in responses:
                    yield response
        except (UserError, OverloadedError) as error:
            await context.abort(status_of(error), str(error))

    async def _generate(
        self, request: verifier_pb2.GenerateRequest, hurry: Hurry | None = None
    ) -> AsyncGenerator[verifier_pb2.GenerateResponse]:
        outlet = (lambda output: hurry(encode_output(output))) if hurry else None
        async with aclosing(self._thread.generate(decode_request(request), outlet)) as outputs:
            async for output in outputs:
                yield encode_output(output)

    async def SetDrafter(
        self, request: verifier_pb2.DrafterChoice, context: Call
    ) -> verifier_pb2.SetDrafterResponse:
        thread = self._thread
        choice = DrafterChoice(request.source, request.version, request.address)
        try:
            await run_detached(
                partial(thread.engine.switch_drafter, choice, thread.run_between_steps)
            )
        except (UserError, OverloadedError) as error:
            await context.abort(status_of(error), str(error))
        except OSError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return verifier_pb2.SetDrafterResponse()

    async def WatchTraffic(
        self, request: verifier_pb2.WatchTrafficRequest, context: Call
    ) -> AsyncIterator[verifier_pb2.WatchTrafficResponse]:
        async for is_busy in self._thread.watch_traffic():
            yield verifier_pb2.WatchTrafficResponse(is_busy=is_busy)

    async def GetStats(
        self, request: verifier_pb2.GetStatsRequest, context: Call
    ) -> verifier_pb2.GetStatsResponse:
        num_running, usage, stats, speculation = await asyncio.to_thread(self._thread.engine.status)
        is_over = speculation.off_reason == "load" and not self._thread.num_open
        return verifier_pb2.GetStatsResponse(
            num_running=num_running,
            num_waiting=max(0, self._thread.num_open - num_running),
            kv_cache_usage=usage,
            drafter_available=speculation.drafter_available,
            drafter_misses=speculation.drafter_misses,
            speed_up=speculation.speed_up,
            speculation_off_reason="" if is_over else speculation.off_reason or "",
            instance=self._instance,
            is_draining=self._drain is not None,
            is_stalled=self._thread.seconds_in_step > UNREADY_SHARE * self._settings.stall_seconds,
            drafter=verifier_pb2.DrafterChoice(**speculation.choice._asdict()),
            drafter_pid=speculation.drafter_pid,
            drafter_node=speculation.drafter_node,
            rounds=verifier_pb2.Durations(**vars(speculation.rounds or Durations())),
            steps=verifier_pb2.Durations(**vars(self._thread.step_times)),
            guesses=speculation.guesses,
            right_guesses=speculation.right_guesses,
            **asdict(stats),
        )


async def serve(
    model: ModelSource, engine: Engine, settings: VerifierSettings, announce: Callable[[str], None]
) -> None:
    """Runs until it is cancelled, it has drained after SIGTERM, or the engine breaks."""
    server = grpc.aio.server(interceptors=[AsyncTokenCheck()], options=SERVER_OPTIONS)
    address = listen(server, settings.host, settings.port)
    compiler = GrammarCompiler(model, engine.vocab_size)
    thread = EngineThread(engine, compiler, asyncio.get_running_loop())
    service = VerifierService(model, thread, settings)
    verifier_pb2_grpc.add_VerifierServicer_to_server(service, server)
    await service.streams.start()
    await server.start()
    if threading.current_thread() is threading.main_thread():
        drain = partial(service.begin_drain, settings.drain_seconds)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    announce(address)
    try:
        ended = asyncio.wrap_future(thread.ended)
        while not (ended.done() or service.has_drained):
            await asyncio.wait([ended], timeout=WATCH_SECONDS)
            if not thread.num_open:
                await asyncio.to_thread(engine.status)  # which notices a death while idle
            if thread.seconds_in_step > settings.stall_seconds:
                log.error("A step has taken over --stall-seconds, %g.", settings.stall_seconds)
                os._exit(1)  # that thread could never be joined
        if ended.done():
            ended.result()
    finally:
        service.streams.close()
        await server.stop(grace=None)
        thread.stop()
