"""Swaps the drafter on every replica, and gives the current one to those that lack it."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from paradraft.core.deployment import DrafterChoice, Supervision
from paradraft.core.errors import UserError, is_lack_of_memory
from paradraft.core.threads import run_detached
from paradraft.gateway.api_errors import ApiError, turned_away
from paradraft.gateway.routing.fleet import CHECK_SECONDS, Fleet
from paradraft.gateway.routing.replica import Replica, VerifierLostError

log = logging.getLogger(__name__)

RETRY_SECONDS = 10


class Swaps:
    """The highest version that any replica reports is current, so gateways need not talk.

    Version 0 is whatever a replica was started with, which a rollout may be changing.
    """

    def __init__(self, fleet: Fleet, supervision: Supervision | None) -> None:
        self.current = DrafterChoice("")
        self._fleet = fleet
        self._supervision = supervision
        self._lock = asyncio.Lock()
        self.is_swapping = False
        self._next_try: dict[int, float] = {}

    async def swap(self, source: str) -> None:
        if self.is_swapping:
            raise ApiError(409, "Another swap is under way.")
        self.is_swapping = True
        try:
            async with self._lock:
                self.take_note()
                await self._swap(DrafterChoice(source, self.current.version + 1))
        finally:
            self.is_swapping = False
            self._make_current(self.current)

    def take_note(self) -> None:
        for replica in self._fleet.ready:
            found = _choice_of(replica)._replace(address="")
            if found.source and (found.version > self.current.version or not self.current.version):
                self._make_current(found)

    async def keep_in_step(self) -> None:
        while True:
            await self.align()
            await asyncio.sleep(CHECK_SECONDS)

    async def align(self) -> None:
        async with self._lock:
            self.take_note()
            await asyncio.gather(*map(self._catch_up, self._fleet.ready))

    async def _swap(self, choice: DrafterChoice) -> None:
        if self._supervision and choice.is_neural:
            try:
                await run_detached(partial(self._supervision.provide_drafters, choice))
            except UserError as error:
                if is_lack_of_memory(error):
                    raise turned_away("overloaded", str(error)) from error
                raise
        has_switched = may_have_switched = False
        try:
            for replica in self._fleet.ready:
                with suppress(VerifierLostError):  # it will catch up
                    await replica.set_drafter(self._addressed(choice, replica))
                    has_switched = True
                may_have_switched = True
            if not has_switched:
                raise ApiError(503, "No replica with a running drafter worker could check it.")
        except ApiError:
            if may_have_switched and self.current.source:  # the old one, at a version that prevails
                self._make_current(self.current._replace(version=choice.version + 1))
            raise
        self._make_current(choice)
        log.info("The drafter is now %r, as version %d.", choice.source, choice.version)

    async def _catch_up(self, replica: Replica) -> None:
        found, wanted = _choice_of(replica), self._addressed(self.current, replica)
        has_moved = wanted.is_neural and wanted.address not in ("", found.address)
        differs = found.source != wanted.source or (
            wanted.is_neural and found.version != wanted.version
        )
        is_known = found.source or not wanted.is_neural  # not while its drafter worker is away
        is_behind = has_moved or (wanted.version and is_known and differs)
        is_due = time.monotonic() > self._next_try.get(replica.number, 0)
        if not (wanted.source and is_behind and is_due):
            return
        try:
            await replica.set_drafter(wanted)
        except (ApiError, VerifierLostError) as error:
            log.warning("Replica %d cannot take the current drafter: %s", replica.number, error)
            self._next_try[replica.number] = time.monotonic() + RETRY_SECONDS

    def _addressed(self, choice: DrafterChoice, replica: Replica) -> DrafterChoice:
        for worker in self._supervision.workers() if self._supervision else ():
            if (worker.role, worker.replica) == ("drafter", replica.number):
                return choice._replace(address=worker.address or "")
        return choice

    def _make_current(self, choice: DrafterChoice) -> None:
        self.current = choice
        if self._supervision and choice.source:
            self._supervision.remember(choice)


def _choice_of(replica: Replica) -> DrafterChoice:
    found = replica.stats.drafter if replica.stats else DrafterChoice("")
    return DrafterChoice(found.source, found.version, found.address)
