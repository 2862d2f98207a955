"""Live acceptance over all replicas: its course in time, and whether a promotion made it fall."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from paradraft.rpc.verifier_pb2 import GetStatsResponse

POINT_SECONDS, MAX_POINTS = 15, 480  # of the history. Times without drafts take none
FULL_GUESSES, FULL_SHARE = 2000, 0.85  # probation ends after so many, and must keep this share
EARLY_GUESSES, EARLY_SHARE = 200, 0.5


class Counts(NamedTuple):
    """First guesses are judged even when they are not verified, so the load does not sway them."""

    drafts: int = 0
    accepted: int = 0
    guesses: int = 0
    right_guesses: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(int.__add__, self, other))


class Point(NamedTuple):
    time: int
    version: int
    counts: Counts


class Meter:
    """Turns the replicas' totals, which start again at a restart or a swap, into increases."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, int], Counts] = {}

    def read(self, replicas: Iterable[GetStatsResponse]) -> Counts:
        last, self._last, increase = self._last, {}, Counts()
        for stats in replicas:
            key, accepted = (stats.instance, stats.drafter.version), sum(stats.accepted_by_position)
            now = self._last[key] = Counts(
                stats.drafts, accepted, stats.guesses, stats.right_guesses
            )
            if min(change := Counts._make(map(int.__sub__, now, last.get(key, now)))) >= 0:
                increase = increase.plus(change)
        return increase


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=MAX_POINTS)

    def add(self, now: float, version: int, counts: Counts) -> None:
        if not (counts.drafts or counts.guesses):
            return
        point = Point(int(now // POINT_SECONDS * POINT_SECONDS), version, counts)
        if self.points and self.points[-1][:2] == point[:2]:
            point = point._replace(counts=self.points.pop().counts.plus(counts))
        self.points.append(point)

    def latest(self, version: int) -> Counts:
        """Of that version's last spell, as far back as makes a fair sample."""
        total = Counts()
        for point in reversed(self.points):
            if point.version != version or total.guesses >= FULL_GUESSES:
                break
            total = total.plus(point.counts)
        return total


class Probation:
    def __init__(self, live_before: Counts, held_out_share_before: float) -> None:
        """The replaced drafter's. Held-out requests were drafted without lookup, so say less."""
        self._counts = Counts()
        self._has_live_figure = live_before.guesses >= EARLY_GUESSES
        self.share_before = held_out_share_before
        if self._has_live_figure:
            self.share_before = live_before.right_guesses / live_before.guesses

    @property
    def share(self) -> float:
        return self._counts.right_guesses / max(1, self._counts.guesses)

    @property
    def is_over(self) -> bool:
        return self._counts.guesses >= FULL_GUESSES

    @property
    def has_fallen(self) -> bool:
        needed = FULL_SHARE if self.is_over and self._has_live_figure else EARLY_SHARE
        return self._counts.guesses >= EARLY_GUESSES and self.share < needed * self.share_before

    def add(self, counts: Counts) -> None:
        self._counts = self._counts.plus(counts)
