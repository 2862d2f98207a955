"""Has every replica serve the drafter that the ledger names, and rolls back one that does worse."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.promotion.acceptance import History, Meter, Probation
from paradraft.gateway.routing.fleet import CHECK_SECONDS, Fleet
from paradraft.gateway.routing.swaps import Swaps
from paradraft.learning.folder import Folder
from paradraft.learning.ledger import Choice, Ledger
from paradraft.learning.presence import Activity, read_activity
from paradraft.models.draft_models import is_untrainable

log = logging.getLogger(__name__)

RETRY_SECONDS = 10
MAX_FAILED_STARTS = 3  # of a drafter worker, after which the drafter itself is blamed


class Promoter:
    def __init__(self, folder: Folder, fleet: Fleet, swaps: Swaps) -> None:
        self.folder, self.ledger, self.history = folder, folder.read(), History()
        self.activity: Activity = "absent"
        self._fleet, self._swaps = fleet, swaps
        self._meter = Meter()
        self._obeyed: Choice | None = None  # only a change is obeyed, so that no swap is undone
        self._probation: Probation | None = None  # of that one
        self._complaint = ""
        self._next_try, self._num_failed_starts = 0.0, 0

    @property
    def version(self) -> int:
        """The learned one that serves, or 0."""
        choice = self.folder.choice_of(self._swaps.current.source)
        return choice if isinstance(choice, int) else 0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.check()

    async def check(self) -> None:
        """No fault of the folder may harm a request."""
        try:
            await self._check()
            self._complaint = ""
        except (UserError, OSError, ApiError) as error:
            if str(error) != self._complaint:
                log.warning("Learning is held up: %s", error)
            self._complaint = str(error)

    async def note_swap(self, source: str) -> None:
        """An operator's. Learning goes on from a trained drafter, and stops for any other."""

        def change(ledger: Ledger) -> None:
            ledger.choose(self.folder.choice_of(source))
            if not is_trainable:
                ledger.pinned_by = ledger.pinned_by or "swap"

        is_trainable = DrafterChoice(source).is_neural
        with suppress(UserError):  # its files may be on another machine
            is_trainable &= not await asyncio.to_thread(is_untrainable, source)
        try:
            await self._edit(change)
        except (UserError, OSError) as error:
            log.warning("The trainer cannot be told of the swap: %s", error)

    async def _check(self) -> None:
        if not self._swaps.current.source:
            self._swaps.take_note()
        current = self._swaps.current
        replicas = (replica.stats for replica in self._fleet.ready)
        counts = self._meter.read(s for s in replicas if s and s.drafter.source == current.source)
        self.history.add(time.time(), self.version, counts)
        self.activity = await asyncio.to_thread(read_activity, self.folder.path)
        self.ledger = await asyncio.to_thread(self.folder.read)
        if self._swaps.is_swapping or not (current.source and self._fleet.ready):
            return
        if self._obeyed is None:
            await self._edit(lambda ledger: self._begin(ledger, current))
        if self._probation:
            if self.version == self._obeyed:
                self._probation.add(counts)
            await self._review(self._probation)
        if self.ledger.serving != self._obeyed and time.monotonic() >= self._next_try:
            await self._obey(self.ledger)

    def _begin(self, ledger: Ledger, found: DrafterChoice) -> None:
        """Another --drafter than at the last start is honoured. With the same, learning resumes."""
        choice = self.folder.choice_of(found.source)
        if not ledger.serving or (found.version == 0 and choice != ledger.started_with):
            log.info("Learning starts from %r.", found.source)
            ledger.started_with = choice
            ledger.choose(choice)

    async def _obey(self, ledger: Ledger) -> None:
        choice, before = ledger.serving, self.history.latest(self.version)
        try:
            await self._swap_to(choice)
        except (ApiError, UserError) as error:
            self._num_failed_starts += isinstance(error, UserError)
            is_unfit = isinstance(error, ApiError) and error.status == 400
            if not is_unfit and self._num_failed_starts < MAX_FAILED_STARTS:
                self._next_try = time.monotonic() + RETRY_SECONDS
                raise
            log.error("The drafter %r was refused: %s", self.folder.source_of(choice), error)
            self._num_failed_starts = 0
            await self._edit(lambda ledger: self._refuse(ledger, choice))
            return
        self._num_failed_starts = 0
        self._obeyed, self._probation = choice, None
        if (version := ledger.current) and version.standing == "on_probation":
            self._probation = Probation(before, version.evidence.before.first_draft_share)

    async def _swap_to(self, choice: Choice) -> None:
        if choice != self.folder.choice_of(self._swaps.current.source):
            await self._swaps.swap(self.folder.source_of(choice))

    def _refuse(self, ledger: Ledger, choice: Choice) -> None:
        if ledger.serving == choice and ledger.current:
            ledger.withdraw("refused")
        elif ledger.serving == choice:
            ledger.serving = self.folder.choice_of(self._swaps.current.source)

    async def _review(self, probation: Probation) -> None:
        """It swaps before it writes, since the disk may be full."""
        version = self.ledger.current
        if not (version and version.number == self._obeyed and version.standing == "on_probation"):
            self._probation = None
            return
        if probation.has_fallen and self.version == version.number:
            log.warning(
                "Rolling back version %d: %.0f%% of its first drafts were right, after %.0f%%.",
                *(version.number, 100 * probation.share, 100 * probation.share_before),
            )
            with suppress(ApiError, UserError):  # obeying the ledger tries again
                await self._swap_to(version.parent)

        def decide(ledger: Ledger) -> None:
            if ledger.current == version and probation.has_fallen:
                ledger.withdraw("rolled_back")
            elif ledger.current == version:
                ledger.choose(version.number)

        if probation.has_fallen or probation.is_over:
            await self._edit(decide)

    async def _edit(self, change: Callable[[Ledger], None]) -> None:
        def edit() -> Ledger:
            with self.folder.edit() as ledger:
                change(ledger)
            return ledger

        self.ledger = await asyncio.to_thread(edit)
