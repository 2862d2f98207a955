"""The benchmark's order, and its time limit."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch

from paradraft.bench.gpu.cases import Shape, time_rounds, time_steps
from paradraft.bench.gpu.engines import time_engines
from paradraft.bench.gpu.isolation import Isolated
from paradraft.bench.gpu.table import Table, print_heading
from paradraft.bench.gpu.transfers import WAYS, time_hop
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.config import Algorithm
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend

CONTEXTS = (256, 4096)
SECONDS_IN_ALL, SECONDS_FOR_A_GROUP = 450, 120

Group = Callable[[Backend, Table], None]


def run(shape: Shape, device: str, repeats: int, contexts: Sequence[int] = CONTEXTS) -> bool:
    """False if anything failed."""
    groups: dict[str, Group] = {"The engine": partial(time_engines, shape, min(contexts))}
    for context in contexts:
        groups[f"Steps at {context}"] = partial(time_steps, shape, context)
    for way in WAYS:
        groups[f"Rounds by {way}"] = partial(time_hop, shape, way, min(contexts))
    for algorithm, context in product(get_args(Algorithm), contexts):
        groups[f"{algorithm} at {context}"] = partial(time_rounds, shape, algorithm, context)
    return run_groups(groups, device, repeats)


def run_groups(groups: Mapping[str, Group], device: str, repeats: int) -> bool:
    """A group starts again without each case that fails."""
    deadline, failed = time.monotonic() + SECONDS_IN_ALL, set[str]()
    with Isolated() as process, TemporaryDirectory() as folder:
        if failure := process.call(partial(_introduce, device), SECONDS_FOR_A_GROUP).failure:
            print(f"Nothing can be timed: {failure}")
            return False
        trace = Path(folder, "case")
        for name, group in groups.items():
            while name not in failed:
                trace.write_text("")
                work = partial(_time, group, device, repeats, trace, failed)
                seconds = min(SECONDS_FOR_A_GROUP, deadline - time.monotonic())
                if not (failure := process.call(work, seconds).failure):
                    break
                failed.add(culprit := trace.read_text() or name)
                print(f"{culprit} failed: {failure}", flush=True)
    return not failed


def _introduce(device: str) -> None:
    backend = open_backend(Hardware(device=device))
    place = "the CPU" if device == "cpu" else torch.cuda.get_device_name(backend.device)
    print_heading(f"{place}, with {backend.name} kernels")


def _time(group: Group, device: str, repeats: int, trace: Path, failed: set[str]) -> None:
    torch.cuda.empty_cache()  # a drafter's worker cannot use what the last group left reserved
    backend = open_backend(Hardware(device=device))
    group(backend, Table(backend.device, repeats, trace, failed))
