"""The verifier's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from paradraft.errors import OverloadedError, UserError
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.messages import FINISH_CODES, decode_request
from paradraft.rpc.transport import SERVER_OPTIONS, listen
from paradraft.speculation.remote import RemoteDrafter
from paradraft.verifier.engine_thread import EngineThread
from paradraft.verifier.native.engine import Engine

Call = grpc.aio.ServicerContext[Any, Any]


class VerifierService(verifier_pb2_grpc.VerifierServicer):
    def __init__(self, model: str, thread: EngineThread, drafter: RemoteDrafter | None) -> None:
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
        )

    async def Generate(
        self, request: verifier_pb2.GenerateRequest, context: Call
    ) -> AsyncIterator[verifier_pb2.GenerateResponse]:
        try:
            async with aclosing(self._thread.generate(decode_request(request))) as outputs:
                async for _, tokens, reason in outputs:
                    code = FINISH_CODES[reason]
                    yield verifier_pb2.GenerateResponse(tokens=tokens, finish_reason=code)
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
            **vars(engine.stats),
        )


async def serve(
    model: str,
    engine: Engine,
    drafter: RemoteDrafter | None,
    *,
    host: str,
    port: int,
    announce: Callable[[str], None],
) -> None:
    """Runs until it is cancelled or the engine breaks."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = listen(server, host, port)
    thread = EngineThread(engine)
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
