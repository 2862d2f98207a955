"""The verifier's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from paradraft.errors import OverloadedError, UserError
from paradraft.generation import OffReason
from paradraft.model_files import find_model
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.messages import decode_request, encode_output
from paradraft.rpc.transport import SERVER_OPTIONS, listen
from paradraft.speculation.interface import Drafter
from paradraft.verifier.engine_thread import EngineThread
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.native.engine import Engine

Call = grpc.aio.ServicerContext[Any, Any]


class VerifierService(verifier_pb2_grpc.VerifierServicer):
    def __init__(self, model: str, thread: EngineThread, drafter: Drafter | None) -> None:
        self._model = model
        self._thread = thread
        self._drafter = drafter

    async def Describe(
        self, request: verifier_pb2.DescribeRequest, context: Call
    ) -> verifier_pb2.DescribeResponse:
        engine = self._thread.engine
        return verifier_pb2.DescribeResponse(
            model=self._model,
            max_model_len=engine.max_model_len,
            vocab_size=engine.model.config.vocab_size,
            is_bit_exact=engine.model.backend.is_bit_exact,
        )

    async def Generate(
        self, request: verifier_pb2.GenerateRequest, context: Call
    ) -> AsyncIterator[verifier_pb2.GenerateResponse]:
        try:
            async with aclosing(self._thread.generate(decode_request(request))) as outputs:
                async for output in outputs:
                    yield encode_output(output)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OverloadedError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    async def GetStats(
        self, request: verifier_pb2.GetStatsRequest, context: Call
    ) -> verifier_pb2.GetStatsResponse:
        engine, drafter = self._thread.engine, self._drafter
        num_running = len(engine.scheduler.running)
        return verifier_pb2.GetStatsResponse(
            num_running=num_running,
            num_waiting=max(0, self._thread.num_open - num_running),
            kv_cache_usage=1 - engine.pool.num_free / engine.pool.num_blocks,
            drafter_available=drafter is not None and drafter.is_available,
            drafter_misses=drafter.num_misses if drafter else 0,
            speed_up=engine.speculator.policy.speed_up if engine.speculator else None,
            speculation_off_reason=self._why_no_rounds() or "",
            **vars(engine.stats),
        )

    def _why_no_rounds(self) -> OffReason | None:
        engine = self._thread.engine
        if self._drafter is None or engine.speculator is None:
            return "no_drafter"
        if not self._drafter.is_available:
            return "drafter_unavailable"
        reason = engine.speculator.policy.pause_reason
        return None if reason == "load" and not engine.num_unfinished else reason


async def serve(
    model: str,
    engine: Engine,
    drafter: Drafter | None,
    *,
    host: str,
    port: int,
    announce: Callable[[str], None],
) -> None:
    """Runs until it is cancelled or the engine breaks."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = listen(server, host, port)
    compiler = GrammarCompiler(find_model(model), engine.model.config.vocab_size, engine.eos_tokens)
    thread = EngineThread(engine, compiler)
    verifier_pb2_grpc.add_VerifierServicer_to_server(
        VerifierService(model, thread, drafter), server
    )
    await server.start()
    announce(address)
    try:
        await asyncio.wrap_future(thread.ended)
    finally:
        await server.stop(grace=None)
        thread.stop()
