"""What a draft round costs against its number of drafts, for drafters of Qwen3-8B.

They have the shapes of the published ones and random weights, which cost the same. On a CPU all
four together need about 12 GB.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import get_args

import torch

from paradraft.bench import plot, random_models
from paradraft.bench.report import RoundTimes
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.config import Algorithm
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import STATE_DTYPE, StateRows

LENGTHS = range(1, 16)
PROMPT_TOKENS = 256
ROWS_A_ROUND = 4  # that are new to the drafter


def load(algorithm: Algorithm, backend: Backend) -> LocalDrafter:
    shape = random_models.QWEN3_8B
    checkpoint = random_models.drafter(shape, algorithm, backend)
    # A causal block is only as long as its draft, as that of a drafter made for that length is.
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, causal=True))
    return LocalDrafter(checkpoint, random_models.RandomModel(shape), backend)


def contexts(drafter: LocalDrafter) -> Iterator[Context]:
    """A prompt, and then what each round adds."""
    config, start, num_rows = drafter.config, 0, PROMPT_TOKENS
    while True:
        states = torch.randn(num_rows, len(config.tap_layers), config.state_width)
        states = states.to(drafter.network.backend.device, STATE_DTYPE)
        yield Context(0, start, StateRows.of(states), [1] * num_rows)
        start, num_rows = start + num_rows, ROWS_A_ROUND


def measure(backend: Backend, repeats: int) -> RoundTimes:
    """Medians, with every drafter and length taking its turn."""
    drafters = {algorithm: load(algorithm, backend) for algorithm in get_args(Algorithm)}
    news = {name: contexts(drafter) for name, drafter in drafters.items()}
    for name, drafter in drafters.items():
        drafter.extend([next(news[name])])
    samples = {name: {length: list[float]() for length in LENGTHS} for name in drafters}
    for _, length, name in product(range(1 + repeats), LENGTHS, drafters):
        request = DraftRequest(next(news[name]), length, Sampling())
        began = time.perf_counter()
        drafters[name].draft([request])
        samples[name][length].append(1000 * (time.perf_counter() - began))
    return {name: {n: median(times[n][1:]) for n in times} for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="(default: cpu)")
    parser.add_argument("--repeats", type=int, default=7, choices=range(1, 101), metavar="N")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=".png, .svg or .pdf")
    args = parser.parse_args()
    if args.plot:
        plot.check_target(args.plot)
    times = measure(open_backend(Hardware(device=args.device)), args.repeats)
    print(f"{'Drafts':<8}", *(f"{length:6}" for length in LENGTHS))
    for name, milliseconds in times.items():
        print(f"{name:<8}", *(f"{figure:6.1f}" for figure in milliseconds.values()))
    if args.plot:
        plot.draw_round_times(args.plot, times)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(str(error)) from error
