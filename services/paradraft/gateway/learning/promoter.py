"""Has every replica serve the drafter that the ledger names, and rolls back one that does worse."""

import asyncio
import logging
import time
from collections.abc import Callable

from paradraft.deployment import DrafterChoice
from paradraft.errors import UserError
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.learning.acceptance import History, Meter, Probation
from paradraft.gateway.routing.fleet import CHECK_SECONDS, Fleet
from paradraft.gateway.routing.swaps import Swaps
from paradraft.learning.folder import Folder
from paradraft.learning.ledger import Choice, Ledger
from paradraft.learning.presence import Activity, read_activity

log = logging.getLogger(__name__)


class Promoter:
    def __init__(self, folder: Folder, fleet: Fleet, swaps: Swaps) -> None:
        self.folder, self.ledger, self.history = folder, folder.read(), History()
        self.activity: Activity = "absent"
        self._fleet, self._swaps = fleet, swaps
        self._meter = Meter()
        self._obeyed: Choice | None = None  # only a change is obeyed, so that no swap is undone
        self._probation: Probation | None = None  # of that one
        self._complaint = ""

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
        """An operator's. Learning goes on from a neural drafter, and stops for any other choice."""

        def change(ledger: Ledger) -> None:
            ledger.serving = self.folder.choice_of(source)
            ledger.is_pinned |= not DrafterChoice(source).is_neural
            if version := ledger.current:
                version.standing = "kept"

        try:
            await self._edit(change)
        except (UserError, OSError) as error:
            log.warning("The trainer cannot be told of the swap: %s", error)

    async def _check(self) -> None:
        self._swaps.take_note()
        current = self._swaps.current
        replicas = (replica.stats for replica in self._fleet.ready)
        counts = self._meter.read(s for s in replicas if s and s.drafter.source == current.source)
        self.history.add(time.time(), self.version, counts)
        self.activity = await asyncio.to_thread(read_activity, self.folder.path)
        self.ledger = await asyncio.to_thread(self.folder.read)
        if not (current.source and self._fleet.ready):
            return
        if self._obeyed is None:
            await self._edit(lambda ledger: self._begin(ledger, current))
        if self._probation:
            self._probation.add(counts)
            await self._review(self._probation)
        if self.ledger.serving != self._obeyed:
            await self._obey(self.ledger)

    def _begin(self, ledger: Ledger, found: DrafterChoice) -> None:
        """Another --drafter than at the last start is honoured. With the same, learning resumes."""
        if not ledger.serving or (found.version == 0 and found.source != ledger.started_with):
            ledger.started_with, ledger.serving = found.source, self.folder.choice_of(found.source)

    async def _obey(self, ledger: Ledger) -> None:
        choice, before = ledger.serving, self.history.latest(self.version)
        source = self.folder.source_of(choice)
        if self.folder.choice_of(source) != self.folder.choice_of(self._swaps.current.source):
            try:
                await self._swaps.swap(source)
            except (ApiError, UserError) as error:
                if isinstance(error, ApiError) and error.status != 400:
                    raise  # to be tried again
                log.error("The drafter %r was refused: %s", source, error)
                await self._edit(lambda ledger: self._refuse(ledger, choice))
                return
        self._obeyed, self._probation = choice, None
        if (version := ledger.current) and version.standing == "on_probation":
            self._probation = Probation(before, version.evidence.before.first_draft_share)

    def _refuse(self, ledger: Ledger, choice: Choice) -> None:
        if ledger.serving == choice and ledger.current:
            ledger.withdraw("refused")
        elif ledger.serving == choice:
            ledger.serving = self.folder.choice_of(self._swaps.current.source)

    async def _review(self, probation: Probation) -> None:
        def decide(ledger: Ledger) -> None:
            version = ledger.current
            if not (version and version.number == self._obeyed):
                return
            if version.standing != "on_probation" or not probation.has_fallen:
                version.standing = "kept"
                return
            ledger.withdraw("rolled_back")
            log.warning(
                "Rolling back version %d: %.0f%% of its first drafts were right, after %.0f%%.",
                *(version.number, 100 * probation.share, 100 * probation.share_before),
            )

        if probation.has_fallen or probation.is_over:
            await self._edit(decide)
            self._probation = None

    async def _edit(self, change: Callable[[Ledger], None]) -> None:
        def edit() -> Ledger:
            with self.folder.edit() as ledger:
                change(ledger)
            return ledger

        self.ledger = await asyncio.to_thread(edit)
