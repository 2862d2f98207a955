"""The routes for operators."""

from collections.abc import Iterator

import pydantic
from fastapi import Request
from fastapi.responses import JSONResponse

from paradraft.core.deployment import Supervision, WorkerState
from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.promotion.promoter import Promoter
from paradraft.gateway.promotion.report import describe_learning
from paradraft.gateway.routing.fleet import Fleet
from paradraft.gateway.routing.replica import Replica
from paradraft.gateway.routing.swaps import Swaps
from paradraft.gateway.web import read_body
from paradraft.text.schema import Schema


class _SwapBody(Schema):
    source: str = pydantic.Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]+$")


class Admin:
    def __init__(
        self,
        fleet: Fleet,
        supervision: Supervision | None,
        swaps: Swaps,
        promoter: Promoter | None,
        metrics: Metrics,
    ) -> None:
        self._swaps = swaps
        self._promoter = promoter
        self._fleet = fleet
        self._supervision = supervision
        self._metrics = metrics

    async def workers(self) -> JSONResponse:
        await self._fleet.glance()
        seen = [one for replica in self._fleet.replicas.values() for one in _workers_of(replica)]
        if self._supervision:  # which knows more, but not whether they are of use
            useful = {(one.role, one.replica, one.pid) for one in seen if one.state == "ready"}
            seen = [
                one._replace(state="unavailable")
                if one.state == "ready"
                and one.role != "trainer"
                and (one.role, one.replica, one.pid) not in useful
                else one
                for one in self._supervision.workers()
            ]
        return JSONResponse([one._asdict() for one in seen])

    async def drafter(self) -> Json:
        await self._fleet.glance()
        if not self._swaps.current.source:
            self._swaps.take_note()
        source, version, _ = self._swaps.current
        replicas = [_figures_of(replica) for replica in self._fleet.replicas.values()]
        found = {"source": source or None, "version": version, "replicas": replicas}
        return found | self._describe_learning()

    async def learning(self) -> Json:
        """For the playground, so it needs only the API's key."""
        await self._fleet.glance()
        return self._describe_learning()

    async def swap_drafter(self, request: Request) -> Json:
        source = _SwapBody.parse(await read_body(request)).source
        try:
            await self._swaps.swap(source)
        except (ApiError, UserError):
            self._metrics.count_swap("refused")
            raise
        self._metrics.count_swap("done")
        if self._promoter:
            await self._promoter.note_swap(source)
        return await self.drafter()

    def _describe_learning(self) -> Json:
        return {"learning": self._promoter and describe_learning(self._promoter, self._fleet)}


def _workers_of(replica: Replica) -> Iterator[WorkerState]:
    found, stats = replica.description, replica.stats
    yield WorkerState(
        "verifier",
        replica.number,
        "ready" if replica.is_ready else "unavailable",
        found.pid or None,
        found.node or None,
        replica.address,
    )
    if stats and stats.drafter.address and stats.speculation_off_reason != "no_drafter":
        yield WorkerState(
            "drafter",
            replica.number,
            "ready" if stats.drafter_available else "unavailable",
            stats.drafter_pid or None,
            stats.drafter_node or None,
            stats.drafter.address,
        )


def _figures_of(replica: Replica) -> Json:
    if not (stats := replica.stats):
        return {"replica": replica.number, "available": False}
    accepted = sum(stats.accepted_by_position)
    return {
        "replica": replica.number,
        "available": stats.drafter_available,
        "source": stats.drafter.source or None,
        "version": stats.drafter.version,
        "accepted_length": 1 + accepted / stats.drafts if stats.drafts else None,
        "speed_up": stats.speed_up if stats.HasField("speed_up") else None,
        "off_reason": stats.speculation_off_reason or None,
    }
