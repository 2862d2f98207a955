"""The gateway's end of one verifier's gRPC service, and what it knows of that one's health."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import grpc

from paradraft.core.deployment import MAX_SWAP_SECONDS, DrafterChoice
from paradraft.core.generation import Output, Request
from paradraft.gateway.api_errors import ApiError, lasting_failure, turned_away
from paradraft.gateway.routing.affinity import Prefixes
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.local_stream import MAX_STREAMS, StreamCall
from paradraft.rpc.messages import decode_output, encode_request
from paradraft.rpc.security import call_metadata, open_async_channel

log = logging.getLogger(__name__)

FROZEN_SECONDS = 5.0
GLANCE_SECONDS = 0.5

_UNCHECKED = "it has not answered yet"


class VerifierLostError(Exception):
    """Another replica may do what this one could not."""


class Replica:
    """Belongs to the event loop in which it is made."""

    def __init__(self, number: int, address: str, model: str) -> None:
        self.number, self.address = number, address
        self.description = verifier_pb2.DescribeResponse()
        self.stats: verifier_pb2.GetStatsResponse | None = None  # while it answers
        self.fault = _UNCHECKED
        self.prefixes = Prefixes()
        self._model = model
        self._channel, self._metadata = open_async_channel(address), call_metadata()
        stub = verifier_pb2_grpc.VerifierStub(self._channel)
        self._stub = cast("verifier_pb2_grpc.VerifierAsyncStub", stub)
        self._calls: set[Any] = set()
        self._num_errands = 0  # other calls, which closing would cancel
        self._instance: int | None = None
        self._num_foreign = 0  # requests of other gateways

    @property
    def is_ready(self) -> bool:
        return not self.fault and self._channel.get_state() == grpc.ChannelConnectivity.READY

    @property
    def is_unchecked(self) -> bool:
        return self.fault == _UNCHECKED

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self._num_errands)

    @property
    def load(self) -> int:
        return len(self._calls) + self._num_foreign

    async def check(self, find_mismatch: Callable[[verifier_pb2.DescribeResponse], str]) -> None:
        num_own_before = len(self._calls)  # one may end while the answer is on its way
        try:
            stats = await self._fetch_stats(FROZEN_SECONDS)
            if stats.instance != self._instance:
                await self._meet(stats.instance)
        except VerifierLostError as error:
            self.stats = None
            self._set_fault(str(error))
            self.evict()
            return
        self.stats = stats
        num_own = max(num_own_before, len(self._calls))
        self._num_foreign = max(0, stats.num_running + stats.num_waiting - num_own)
        if stats.is_draining:
            self._set_fault("it is draining")
        elif stats.is_stalled:
            self._set_fault("it has stalled")
        else:
            self._set_fault(find_mismatch(self.description))

    async def glance(self) -> None:
        """Refreshes its figures, if that is quick."""
        if self.stats:
            with suppress(VerifierLostError):
                self.stats = await self._fetch_stats(GLANCE_SECONDS)

    async def generate(self, request: Request) -> AsyncGenerator[Output]:
        call = self._start_call(encode_request(request))
        self._calls.add(call)
        try:
            with _translating_errors():
                async for reply in call:
                    if reply.finish_reason:  # cancelling just then makes the verifier log an error
                        await call.code()
                    yield decode_output(reply)
        except VerifierLostError as error:
            self._set_fault(str(error))
            raise
        except asyncio.CancelledError:
            if call in self._calls or cast(asyncio.Task[Any], asyncio.current_task()).cancelling():
                raise
            raise VerifierLostError(self.fault) from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def evict(self) -> None:
        """Its streams then end with a VerifierLostError."""
        while self._calls:
            self._calls.pop().cancel()

    async def set_drafter(self, choice: DrafterChoice) -> None:
        message = verifier_pb2.DrafterChoice(**choice._asdict())
        with self._errand():
            await self._stub.SetDrafter(message, timeout=MAX_SWAP_SECONDS, metadata=self._metadata)
        await self.glance()

    async def close(self) -> None:
        self.evict()
        await self._channel.close()

    def _start_call(self, request: verifier_pb2.GenerateRequest) -> Any:
        if len(self._calls) < MAX_STREAMS:
            with suppress(OSError):
                return StreamCall(self.description.shortcut, request)
        return self._stub.Generate(request, metadata=self._metadata)

    async def _fetch_stats(self, seconds: float) -> verifier_pb2.GetStatsResponse:
        with self._errand():
            request = verifier_pb2.GetStatsRequest()
            return await self._stub.GetStats(request, timeout=seconds, metadata=self._metadata)

    async def _meet(self, instance: int) -> None:
        with _translating_errors():
            found = await self._stub.Describe(
                verifier_pb2.DescribeRequest(), timeout=FROZEN_SECONDS, metadata=self._metadata
            )
        if found.model != self._model:
            raise VerifierLostError(f"it runs {found.model}, not {self._model}")
        self.description, self._instance, self.prefixes = found, instance, Prefixes()

    @contextmanager
    def _errand(self) -> Iterator[None]:
        self._num_errands += 1
        try:
            with _translating_errors():
                yield
        finally:
            self._num_errands -= 1

    def _set_fault(self, fault: str) -> None:
        if fault and fault != self.fault:
            log.warning("The verifier at %s is not ready: %s.", self.address, fault)
        elif self.fault and not fault:
            log.info("The verifier at %s is ready.", self.address)
        self.fault = fault


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.UsageError as error:
        raise VerifierLostError("it is no longer listed") from error
    except grpc.aio.AioRpcError as error:
        match error.code():
            case grpc.StatusCode.INVALID_ARGUMENT:
                raise ApiError(400, str(error.details())) from error
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise turned_away("overloaded", str(error.details())) from error
            case grpc.StatusCode.DATA_LOSS:
                raise lasting_failure("nan_logits", str(error.details())) from error
            case grpc.StatusCode.UNAUTHENTICATED:
                raise VerifierLostError(str(error.details()).rstrip(".")) from error
        raise VerifierLostError(error.code().name) from error
