"""Speed against load: so many users at once, each sending a request as its last one ends."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, product
from statistics import median
from typing import Any, NamedTuple

from tqdm import tqdm

from paradraft.bench.endpoint import Contender, Run
from paradraft.text.prompt_files import Chat

MIN_REQUESTS = 4  # in a trial


@dataclass(frozen=True)
class Point:
    """Medians of the trials."""

    name: str
    concurrency: int
    tokens_per_second: float  # of all users together, prefill included
    tokens_per_second_per_user: float
    speed_up: float  # over the first contender, trial by trial
    num_equal_texts: int  # to the first contender's
    num_requests: int


class _Trial(NamedTuple):
    runs: list[Run]
    seconds: float

    @property
    def num_tokens(self) -> int:
        return sum(run.num_tokens for run in self.runs)

    @property
    def speed(self) -> float:
        return self.num_tokens / self.seconds

    @property
    def speed_per_user(self) -> float:
        return self.num_tokens / sum(run.total_seconds for run in self.runs)


def sweep(
    contenders: Sequence[Contender],
    prompts: Sequence[Chat],
    settings: dict[str, Any],
    loads: Sequence[int],
    *,
    repeats: int,
    requests_per_user: int,
) -> list[Point]:
    """Every contender gets the same requests in turn, and each takes its turn at going first."""
    for contender in contenders:
        contender.warm_up(settings)
    trials = {load: [list[_Trial]() for _ in contenders] for load in loads}
    numbers, turns = count(), [*product(range(repeats), enumerate(loads))]
    for repeat, (place, load) in tqdm(turns, "Loads", leave=False, disable=None):
        seeds = [next(numbers) for _ in range(max(requests_per_user * load, MIN_REQUESTS))]
        requests = [(prompts[seed % len(prompts)], {**settings, "seed": seed}) for seed in seeds]
        for turn in range(len(contenders)):
            index = (repeat + place + turn) % len(contenders)
            trials[load][index].append(_run_trial(contenders[index], requests, load))
    return [
        _summarize(contender.name, load, own, by_contender[0])
        for load, by_contender in trials.items()
        for contender, own in zip(contenders, by_contender, strict=True)
    ]


def _run_trial(
    contender: Contender, requests: Sequence[tuple[Chat, dict[str, Any]]], load: int
) -> _Trial:
    contender = contender.sharing_prefixes()
    with ThreadPoolExecutor(load) as users:
        began = time.perf_counter()
        runs = list(users.map(lambda request: contender.stream(*request), requests))
        return _Trial(runs, time.perf_counter() - began)


def _summarize(name: str, load: int, trials: list[_Trial], baseline: list[_Trial]) -> Point:
    pairs = list(zip(trials, baseline, strict=True))
    equal = [a.text == b.text for x, y in pairs for a, b in zip(x.runs, y.runs, strict=True)]
    return Point(
        name=name,
        concurrency=load,
        tokens_per_second=median(trial.speed for trial in trials),
        tokens_per_second_per_user=median(trial.speed_per_user for trial in trials),
        speed_up=median(own.speed / plain.speed for own, plain in pairs),
        num_equal_texts=sum(equal),
        num_requests=len(equal),
    )
