"""The verifier's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from paradraft.errors import OverloadedError, UserError
from paradraft.model_files import find_model
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.messages import decode_request, encode_output
from paradraft.rpc.transport import SERVER_OPTIONS, listen
from paradraft.verifier.engine_thread import EngineThread
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.interface import Engine

Call = grpc.aio.ServicerContext[Any, Any]


class VerifierService(verifier_pb2_grpc.VerifierServicer):
    def __init__(self, model: str, thread: EngineThread) -> None:
        self._model = model
        self._thread = thread

    async def Describe(
        self, request: verifier_pb2.DescribeRequest, context: Call
    ) -> verifier_pb2.DescribeResponse:
        engine = self._thread.engine
        return verifier_pb2.DescribeResponse(
            model=self._model,
            max_model_len=engine.max_model_len,
            vocab_size=engine.vocab_size,
            is_bit_exact=engine.is_bit_exact,
            engine=engine.name,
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
            **vars(stats),
        )


async def serve(
    model: str, engine: Engine, *, host: str, port: int, announce: Callable[[str], None]
) -> None:
    """Runs until it is cancelled or the engine breaks."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = listen(server, host, port)
    compiler = GrammarCompiler(find_model(model), engine.vocab_size, engine.eos_tokens)
    thread = EngineThread(engine, compiler)
    verifier_pb2_grpc.add_VerifierServicer_to_server(VerifierService(model, thread), server)
    await server.start()
    announce(address)
    try:
        await asyncio.wrap_future(thread.ended)
    finally:
        await server.stop(grace=None)
        thread.stop()
