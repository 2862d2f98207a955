"""Which drafters were learned, and which one should serve. See docs/reference/stored-formats.md."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.errors import UserError

FORMAT_VERSION = 1
KEPT_VERSIONS = 8

Choice = int | str  # a learned version's number, or a source as for --drafter
Standing = Literal["on_probation", "kept", "rolled_back", "refused"]


@dataclass(frozen=True)
class Score:
    """Of a drafter, on held-out requests."""

    accepted_length: float
    first_draft_share: float  # of rounds, in which it was right


@dataclass(frozen=True, kw_only=True)
class Evidence:
    algorithm: str
    requests: int  # that it trained on, without the general prompts
    tokens: int  # generated in those
    held_out_requests: int
    before: Score
    after: Score


@dataclass(kw_only=True)
class Version:
    number: int
    parent: Choice
    created: Annotated[float, Field(ge=0, lt=2**37)]  # a date that can be printed
    learned_until: int  # the time of the newest record that it saw
    evidence: Evidence
    standing: Standing = "on_probation"
    is_from_nothing: bool = False  # none of its ancestors was trained elsewhere


@dataclass(kw_only=True)
class Ledger:
    format_version: int = FORMAT_VERSION
    model_fingerprint: str = ""
    started_with: Choice = ""  # the server's --drafter
    serving: Choice = ""
    pinned_by: Literal["command", "swap"] | None = None
    tried_until: int = 0  # the time of the newest record that any candidate saw
    num_promoted: int = 0
    num_rejected: int = 0
    num_rolled_back: int = 0
    num_purges: int = 0
    versions: list[Version] = field(default_factory=list)

    @property
    def current(self) -> Version | None:
        return self.find(self.serving)

    @property
    def is_pinned(self) -> bool:
        return self.pinned_by is not None

    @property
    def is_from_nothing(self) -> bool:
        """Whether all that the current drafter knows, if anything, was learned here."""
        return self.current.is_from_nothing if self.current else self.serving in WITHOUT_NETWORK

    def find(self, choice: Choice) -> Version | None:
        return next((version for version in self.versions if version.number == choice), None)

    def choose(self, choice: Choice) -> None:
        """As the operator does. That ends a probation, and the pin of an earlier swap."""
        self.serving = choice
        if version := self.current:
            version.standing = "kept"
        if self.pinned_by == "swap":
            self.pinned_by = None

    def restore(self, number: int) -> None:
        """0 is the drafter that the server started with."""
        if number and not self.find(number):
            known = ", ".join(str(n) for n in [0, *(one.number for one in self.versions)])
            raise UserError(f"There is no version {number}. Choose from {known}.")
        self.choose(number or self.started_with)

    def promote(self, evidence: Evidence, learned_until: int, now: float) -> Version:
        self.num_promoted += 1
        version = Version(
            number=self.num_promoted,
            parent=self.serving,
            created=now,
            learned_until=learned_until,
            evidence=evidence,
            is_from_nothing=self.is_from_nothing,
        )
        if parent := self.current:
            parent.standing = "kept"
        self.versions.append(version)
        self.serving = version.number
        return version

    def withdraw(self, standing: Literal["rolled_back", "refused"]) -> None:
        """The current version, in favour of the drafter that it replaced."""
        version = self.current
        assert version is not None
        version.standing = standing
        self.num_rolled_back += standing == "rolled_back"
        is_gone = isinstance(version.parent, int) and not self.find(version.parent)
        self.serving = self.started_with if is_gone else version.parent

    def forget_old_versions(self) -> None:
        """But for those that a rollback, or the next start, would need."""
        needed = {self.started_with, self.serving, self.current and self.current.parent}
        old = self.versions[:-KEPT_VERSIONS]
        self.versions = [one for one in self.versions if one not in old or one.number in needed]

    def forget_all_versions(self) -> None:
        if isinstance(self.started_with, int):
            self.started_with = "lookup"
        if isinstance(self.serving, int):
            self.serving = self.started_with
        self.versions = []
