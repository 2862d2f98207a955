"""Where the time of a decoding step goes."""

import time

from paradraft.kernels.backend import Backend, KernelSeconds
from paradraft.speculation.sources.model import RoundCost
from paradraft.verifier.stats import EngineStats


class StepClock:
    """It starts when it is made. It records nothing unless the backend times its kernels."""

    def __init__(self, backend: Backend) -> None:
        self._began = time.perf_counter()
        self._backend = backend
        self._kernels_before = backend.seconds()
        self._stages: dict[str, float] = {}
        self.until_verified = 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def end_pass(self) -> None:
        """Before any round, since a drafter in this process shares the kernels."""
        self.until_verified = self.elapsed
        if (before := self._kernels_before) and (after := self._backend.seconds()):
            spent = map(float.__sub__, after, before)
            self._stages = dict(zip(KernelSeconds._fields, spent, strict=True))

    def record(self, stats: EngineStats, round_cost: RoundCost) -> None:
        if self._stages:
            stages = self._stages | round_cost._asdict()
            stats.count_step(stages | {"python": self.elapsed - sum(stages.values())})
