"""Which fault comes when."""

from random import Random
from typing import NamedTuple

ROLES = ("verifier", "drafter")
SIGNALS = ("kill", "freeze", "pause")  # a pause is a freeze that is thawed
SWAPS = ("good", "truncated", "misconfigured")
KINDS = [(action, role) for action in SIGNALS for role in ROLES] + [("swap", s) for s in SWAPS]
PAUSE_SECONDS = (2, 8)  # on both sides of the 5 s after which streams leave a verifier


class Fault(NamedTuple):
    at: float
    action: str
    subject: str
    pause_seconds: float


def plan(num_faults: int, seconds: float, random: Random) -> list[Fault]:
    """Every kind comes once before any comes again, each somewhere in its share of the time."""
    kinds: list[tuple[str, str]] = []
    while len(kinds) < num_faults:
        kinds += random.sample(KINDS, len(KINDS))
    share = seconds / num_faults
    return [
        Fault((index + random.random()) * share, *kind, random.uniform(*PAUSE_SECONDS))
        for index, kind in enumerate(kinds[:num_faults])
    ]
