"""Knows whether the verifiers that share the trainer's cores have work."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import grpc

from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.security import call_metadata, open_async_channel

QUIET_SECONDS = 0.25  # a client's next request often follows its last at once
RETRY_SECONDS = 0.5


class TrafficWatch:
    """One of its two events is always set. A verifier that does not answer may be starting."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.busy, self.quiet = asyncio.Event(), asyncio.Event()
        self._addresses, self._busy_ones = addresses, set(addresses)
        self._settling: asyncio.TimerHandle | None = None
        (self.busy if addresses else self.quiet).set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._watch, self._addresses))

    async def _watch(self, address: str) -> None:
        async with open_async_channel(address) as channel:
            stub = verifier_pb2_grpc.VerifierStub(channel)
            watch = cast("verifier_pb2_grpc.VerifierAsyncStub", stub).WatchTraffic
            while True:
                with suppress(grpc.RpcError):
                    async for news in watch(
                        verifier_pb2.WatchTrafficRequest(), metadata=call_metadata()
                    ):
                        self._note(address, is_busy=news.is_busy)
                self._note(address, is_busy=True)
                await asyncio.sleep(RETRY_SECONDS)

    def _note(self, address: str, *, is_busy: bool) -> None:
        if self._settling:
            self._settling.cancel()
        if is_busy:
            self._busy_ones.add(address)
            self.quiet.clear()
            self.busy.set()
            return
        self._busy_ones.discard(address)
        if not self._busy_ones:
            self._settling = asyncio.get_running_loop().call_later(QUIET_SECONDS, self._settle)

    def _settle(self) -> None:
        self.busy.clear()
        self.quiet.set()
