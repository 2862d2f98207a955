"""The gateway's end of the verifier's gRPC service. Its failures become API errors."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import cast

import grpc

from paradraft.gateway.api_errors import ApiError, overloaded
from paradraft.generation import Output, Request
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.messages import decode_output, encode_request
from paradraft.rpc.transport import CHANNEL_OPTIONS

PROBE_SECONDS = 2.0


class VerifierClient:
    """Belongs to the event loop in which it is made."""

    def __init__(self, address: str, model: str) -> None:
        self._model = model
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        stub = verifier_pb2_grpc.VerifierStub(self._channel)
        self._stub = cast("verifier_pb2_grpc.VerifierAsyncStub", stub)
        self._description: verifier_pb2.DescribeResponse | None = None

    async def describe(self, *, refresh: bool = False) -> verifier_pb2.DescribeResponse:
        if refresh or self._description is None:
            with self._as_api_errors():
                request = verifier_pb2.DescribeRequest()
                reply = await self._stub.Describe(request, timeout=PROBE_SECONDS)
            if reply.model != self._model:
                raise ApiError(503, f"The verifier runs {reply.model}, not {self._model}.")
            self._description = reply
        return self._description

    async def stats(self) -> verifier_pb2.GetStatsResponse:
        with self._as_api_errors():
            return await self._stub.GetStats(verifier_pb2.GetStatsRequest(), timeout=PROBE_SECONDS)

    async def generate(self, request: Request) -> AsyncGenerator[Output]:
        call = self._stub.Generate(encode_request(request))
        try:
            with self._as_api_errors():
                async for reply in call:
                    if reply.finish_reason:  # cancelling just then makes the verifier log an error
                        await call.code()
                    yield decode_output(reply)
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    @contextmanager
    def _as_api_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ApiError(400, str(error.details())) from error
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise overloaded(str(error.details())) from error
            self._description = None  # it may come back with other settings
            raise ApiError(503, f"The verifier is unavailable ({error.code().name}).") from error
