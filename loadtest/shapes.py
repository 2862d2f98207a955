"""How the number of users changes in a run."""

import math
from collections.abc import Callable

from locust import LoadTestShape

# From the share of the run that has passed to the share of the users that are active.
SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda progress: 1,
    "ramp": lambda progress: progress,
    "burst": lambda progress: 1 if 0.4 <= progress < 0.6 else 0.25,
}


class Shape(LoadTestShape):
    def __init__(self, name: str, peak_users: int, seconds: float) -> None:
        super().__init__()
        self._share = SHAPES[name]
        self._peak_users = peak_users
        self._seconds = seconds

    def tick(self) -> tuple[int, float] | None:
        progress = self.get_run_time() / self._seconds
        if progress >= 1:
            return None
        return max(1, math.ceil(self._peak_users * self._share(progress))), self._peak_users
