"""Times cases by turns, and prints each beside the time just to read its bytes."""

import time
import traceback
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

import torch

from paradraft.core.errors import UserError

BATCHES = (1, 8, 32)
WARM_UPS = 3
PROBE_BYTES = {"cuda": 2**30, "cpu": 2**27}  # far beyond any cache


class Case(NamedTuple):
    work: Callable[[], object]  # ends by waiting for its result
    num_bytes: int  # that it must read


def print_heading(place: str) -> None:
    print(f"Milliseconds on {place}. In brackets is the floor: the time just to read the memory.")
    print(f"{'Sequences':<44}", *(f"{batch:>16}" for batch in BATCHES), flush=True)


class Table:
    def __init__(self, device: torch.device, repeats: int) -> None:
        self._repeats, self._num_failures = repeats, 0
        probe = torch.ones(PROBE_BYTES[device.type] // 4, device=device)
        seconds = min(_time(lambda: probe.sum().item()) for _ in range(5))
        self._bytes_per_second = probe.nbytes / seconds

    def add(self, rows: Mapping[str, Callable[[int], Case]]) -> None:
        """Each row makes its case for a batch. The figures are medians."""
        cases = {(name, batch): make(batch) for name, make in rows.items() for batch in BATCHES}
        seconds = {key: list[float]() for key in cases}
        for _ in range(WARM_UPS + self._repeats):
            for key in list(seconds):
                try:
                    seconds[key].append(_time(cases[key].work))
                except Exception:
                    traceback.print_exc()
                    del seconds[key]
        self._num_failures += len(cases) - len(seconds)

        def cell(key: tuple[str, int]) -> str:
            if key not in seconds:
                return "failed"
            floor = cases[key].num_bytes / self._bytes_per_second
            return f"{1000 * median(seconds[key][WARM_UPS:]):.2f} ({1000 * floor:.2f})"

        for name in rows:
            print(f"{name:<44}", *(f"{cell((name, batch)):>16}" for batch in BATCHES), flush=True)

    def check(self) -> None:
        if self._num_failures:
            raise UserError(f"{self._num_failures} of its cases raised the errors above.")


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
