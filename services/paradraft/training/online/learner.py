"""The trainer's loop: wait for enough requests, make a candidate, and promote it or drop it."""

import asyncio
import logging
import shutil
import time
from collections.abc import Coroutine
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import grpc

from paradraft.core.errors import UserError
from paradraft.learning.folder import Folder
from paradraft.learning.ledger import Ledger
from paradraft.learning.presence import Presence
from paradraft.training.online.attempt import Attempt, Outcome
from paradraft.training.online.candidate_process import CandidateProcess
from paradraft.training.online.general_answers import GeneralAnswers
from paradraft.training.online.selection import select
from paradraft.training.online.traffic_watch import TrafficWatch

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 5.0, 600.0


@dataclass
class Learner:
    folder: Folder
    presence: Presence
    traffic: TrafficWatch
    general: GeneralAnswers
    template: Attempt  # without the current drafter

    async def run(self) -> None:
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            try:
                ledger = await self._wait_until_due()
                await _race(self._learn(ledger), self._wait_for_change(ledger))
                backoff = FIRST_BACKOFF_SECONDS
            except (UserError, OSError, grpc.RpcError) as error:
                cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                log.warning("No candidate was made. The next try is in %g s. %s", backoff, cause)
                self.presence.tell("failing")
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    async def _wait_until_due(self) -> Ledger:
        shutil.rmtree(self.folder.candidate, ignore_errors=True)
        while True:
            ledger = self.folder.read()
            self.presence.tell("pinned" if ledger.is_pinned else "waiting")
            may_learn = ledger.serving and not ledger.is_pinned and self.traffic.quiet.is_set()
            if may_learn and select(self.folder.store).is_due(ledger.tried_until):
                return ledger
            await asyncio.sleep(CHECK_SECONDS)

    async def _wait_for_change(self, ledger: Ledger) -> None:
        while _premises(self.folder.read()) == _premises(ledger):
            await asyncio.sleep(CHECK_SECONDS)
        log.info("Dropping the candidate after a swap, a pin or a purge.")

    async def _learn(self, ledger: Ledger) -> None:
        await self._answer_general_prompts()
        await self._wait_for_quiet()
        attempt = replace(
            self.template,
            source=self.folder.source_of(ledger.serving),
            learned_until=ledger.current.learned_until if ledger.current else 0,
            is_from_nothing=ledger.is_from_nothing,
        )
        log.info("Training a candidate to replace %s.", attempt.source)
        newest = select(self.folder.store).newest  # which may lack a layer that the drafter reads
        with closing(CandidateProcess(attempt)) as training:
            outcome = await _race(training.outcome(), self._give_way(training))
        self._judge(outcome, ledger, max(newest, outcome.learned_until))

    async def _answer_general_prompts(self) -> None:
        if not select(self.folder.store).general:
            self.general.forget()
        while missing := self.general.find_missing(select(self.folder.store).general):
            await self._wait_for_quiet()
            self.presence.tell("answering")
            await _race(self.general.ask(missing), self.traffic.busy.wait())

    async def _wait_for_quiet(self) -> None:
        if self.traffic.busy.is_set():
            self.presence.tell("yielding")
            await self.traffic.quiet.wait()

    async def _give_way(self, training: CandidateProcess) -> None:
        while True:
            self.presence.tell("training")
            await self.traffic.busy.wait()
            training.pause()
            await self._wait_for_quiet()
            training.resume()

    def _judge(self, outcome: Outcome, began_with: Ledger, tried_until: int) -> None:
        folder, evidence = self.folder, outcome.evidence
        with folder.edit() as ledger:
            if _premises(ledger) != _premises(began_with):
                return
            ledger.tried_until, verdict = tried_until, "Rejected a candidate"
            if outcome.is_better:
                version = ledger.promote(evidence, outcome.learned_until, time.time())
                ledger.forget_old_versions()
                shutil.rmtree(folder.source_of(version.number), ignore_errors=True)  # after a kill
                folder.candidate.rename(folder.source_of(version.number))
                verdict = f"Promoted version {version.number}"
            else:
                ledger.num_rejected += 1
        lengths = evidence.after.accepted_length, evidence.before.accepted_length
        log.info(
            "%s: accepted length %.2f against %.2f, on %d held-out requests.",
            *(verdict, *lengths, evidence.held_out_requests),
        )


def _premises(ledger: Ledger) -> object:
    """A candidate is void once one of these changes."""
    return ledger.serving, ledger.is_pinned, ledger.num_purges


async def _race(*runners: Coroutine[Any, Any, Any]) -> Any:
    """The result of the first to end. The others have been cancelled by then."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
