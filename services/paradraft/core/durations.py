"""A histogram that a worker fills, and that the gateway shows."""

from bisect import bisect_left
from dataclasses import dataclass, field

BUCKET_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


@dataclass
class Durations:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds
