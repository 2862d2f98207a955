"""What the trainer asks of the process that makes a candidate, and what that answers."""

from dataclasses import dataclass

from paradraft.learning.ledger import Evidence


@dataclass(frozen=True, kw_only=True)
class Attempt:
    model: str
    lora: str | None = None
    folder: str
    algorithm: str  # for a new drafter
    device: str
    threads: int | None
    source: str = "none"  # of the current drafter
    learned_until: int = 0  # by that drafter
    is_from_nothing: bool = True  # so it has nothing to forget, and much to learn


@dataclass(frozen=True, kw_only=True)
class Outcome:
    evidence: Evidence
    is_better: bool
    learned_until: int
