"""Times cases by turns, and prints each beside the time just to read its bytes."""

import time
from collections.abc import Callable, Collection, Mapping
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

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
    """A failure ends it, since a GPU's error spoils all later work. `trace` then names the case."""

    def __init__(
        self, device: torch.device, repeats: int, trace: Path, failed: Collection[str]
    ) -> None:
        self.num_runs, self._trace, self._failed = WARM_UPS + repeats, trace, failed
        probe = torch.ones(PROBE_BYTES[device.type] // 4, device=device)
        seconds = min(_time(lambda: probe.sum().item()) for _ in range(5))
        self._bytes_per_second = probe.nbytes / seconds

    def add(self, rows: Mapping[str, Callable[[int], Case]]) -> None:
        """Each row makes its case for a batch. The figures are medians."""
        cases = {
            _label(name, batch): make(batch)
            for name, make in rows.items()
            for batch in BATCHES
            if _label(name, batch) not in self._failed
        }
        seconds = {label: list[float]() for label in cases}
        for _, label in product(range(self.num_runs), cases):
            self._trace.write_text(label)
            seconds[label].append(_time(cases[label].work))
        self._trace.write_text("")

        def cell(label: str) -> str:
            if label not in cases:
                return "failed"
            floor = cases[label].num_bytes / self._bytes_per_second
            return f"{1000 * median(seconds[label][WARM_UPS:]):.2f} ({1000 * floor:.2f})"

        for name in rows:
            print(f"{name:<44}", *(f"{cell(_label(name, n)):>16}" for n in BATCHES), flush=True)


def _label(name: str, batch: int) -> str:
    return f"{name}, {batch} at once"


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
