"""Watches the replicas, and picks one for each request."""

import asyncio
import math
import time
from functools import partial

from paradraft.core.generation import Request
from paradraft.gateway.api_errors import ApiError, turned_away
from paradraft.gateway.chores import persist
from paradraft.gateway.routing.affinity import keys_of
from paradraft.gateway.routing.discovery import Discovery
from paradraft.gateway.routing.replica import Replica
from paradraft.rpc.verifier_pb2 import DescribeResponse

CHECK_SECONDS = 0.5
TOKENS_PER_REQUEST = 256  # a cached prefix this long makes up for one more open request
_ANSWER_SETTINGS = {
    "quantization": "--quantization",
    "adapter": "--lora",
    "kv_cache_dtype": "--kv-cache-dtype",
}


class Fleet:
    def __init__(self, model: str, discover: Discovery, failover_seconds: float) -> None:
        self.replicas: dict[int, Replica] = {}
        self.num_waiting = 0  # for a replica
        self._model = model
        self._discover = discover
        self._failover_seconds = failover_seconds
        self._last_ready = -math.inf
        self._description: DescribeResponse | None = None
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.is_ready]

    async def start(self) -> None:
        await self._follow_discovery()
        self._keep(asyncio.create_task(persist("Finding verifiers", self._watch_all)))
        while any(replica.is_unchecked for replica in self.replicas.values()) and not self.ready:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    async def glance(self) -> None:
        await asyncio.gather(*(replica.glance() for replica in self.replicas.values()))

    def describe(self) -> DescribeResponse:
        """It outlasts the replicas, so that requests can wait for one to restart."""
        if ready := self.ready:
            self._description = min((r.description for r in ready), key=lambda d: d.max_model_len)
        if self._description is None:
            raise self.explain_outage()
        return self._description

    async def choose(self, request: Request) -> Replica:
        """Without a ready one, it waits until `failover_seconds` after the last was lost."""
        self.num_waiting += 1
        try:
            while not (ready := self.ready):
                if time.monotonic() > self._last_ready + self._failover_seconds:
                    raise self.explain_outage()
                await asyncio.sleep(CHECK_SECONDS / 5)
        finally:
            self.num_waiting -= 1
        keys = keys_of(request) if len(self.replicas) > 1 else []
        best = min(
            ready, key=lambda r: TOKENS_PER_REQUEST * r.load - r.prefixes.count_known_tokens(keys)
        )
        best.prefixes.add(keys)
        return best

    def explain_outage(self) -> ApiError:
        faults = {replica.fault for replica in self.replicas.values() if replica.fault}
        cause = "; ".join(sorted(faults)) or "none can be found"
        return turned_away("unavailable", f"The verifier is unavailable ({cause}).")

    async def _watch_all(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self._follow_discovery()

    async def _follow_discovery(self) -> None:
        found = await self._discover()
        known = {(replica.number, replica.address): replica for replica in self.replicas.values()}
        self.replicas = {n: known.get((n, at)) or self._add(n, at) for n, at in found.items()}

    def _add(self, number: int, address: str) -> Replica:
        replica = Replica(number, address, self._model)
        self._keep(asyncio.create_task(self._watch(replica)))
        return replica

    async def _watch(self, replica: Replica) -> None:
        try:
            await persist(f"Watching {replica.address}", partial(self._keep_checking, replica))
        finally:
            await replica.close()

    async def _keep_checking(self, replica: Replica) -> None:
        """One that is no longer listed may still be draining."""
        while self.replicas.get(replica.number) is replica or not replica.is_idle:
            await replica.check(self._find_mismatch)
            if self.ready:
                self._last_ready = time.monotonic()
                self.describe()
                if replica.stats and replica.stats.is_stalled:
                    replica.evict()
            await asyncio.sleep(CHECK_SECONDS)

    def _find_mismatch(self, found: DescribeResponse) -> str:
        """Another rounding or adapter takes over only once no stream can be waiting to resume."""
        is_over = time.monotonic() > self._last_ready + self._failover_seconds + CHECK_SECONDS
        usual = found if is_over else self._description or found
        for field, flag in _ANSWER_SETTINGS.items():
            if getattr(found, field) != getattr(usual, field):
                return f"its {flag} is not that of the replicas in service"
        return ""

    def _keep(self, watcher: asyncio.Task[None]) -> None:
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
