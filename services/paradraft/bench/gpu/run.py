"""The benchmark's order, and its time limit."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

import torch

from paradraft.bench.gpu.cases import Shape, time_rounds, time_steps
from paradraft.bench.gpu.isolation import Isolated
from paradraft.bench.gpu.table import Table, print_heading
from paradraft.bench.gpu.transfers import time_transfers
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.config import Algorithm
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend

CONTEXTS = (256, 4096)
SECONDS_IN_ALL, SECONDS_FOR_A_GROUP = 450, 120

Group = Callable[[Backend, Table], None]


def run(shape: Shape, device: str, repeats: int, contexts: Sequence[int] = CONTEXTS) -> bool:
    """False if anything failed."""
    groups: dict[str, Group] = {}
    for context in contexts:
        groups[f"Steps at {context}"] = partial(time_steps, shape, context)
    for algorithm in get_args(Algorithm):
        groups[f"Rounds of {algorithm}"] = partial(time_rounds, shape, algorithm, contexts)
    groups["Transfers"] = partial(time_transfers, shape)

    deadline, has_failed = time.monotonic() + SECONDS_IN_ALL, False
    with Isolated() as process:
        if failure := process.call(partial(_introduce, device), SECONDS_FOR_A_GROUP):
            print(f"Nothing can be timed: {failure}")
            return False
        for name, group in groups.items():
            seconds = min(SECONDS_FOR_A_GROUP, deadline - time.monotonic())
            if failure := process.call(partial(_time, group, device, repeats), seconds):
                print(f"{name} failed: {failure}", flush=True)
                has_failed = True
    return not has_failed


def _introduce(device: str) -> None:
    backend = open_backend(Hardware(device=device))
    place = "the CPU" if device == "cpu" else torch.cuda.get_device_name(backend.device)
    print_heading(f"{place}, with {backend.name} kernels")


def _time(group: Group, device: str, repeats: int) -> None:
    backend = open_backend(Hardware(device=device))
    table = Table(backend.device, repeats)
    group(backend, table)
    table.check()
