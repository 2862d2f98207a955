"""Whether the controller learns what drafted rows cost, which with experts is far from nothing.

A random model has no drafter. This one knows the text, costs no time, and errs at a given rate.
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from statistics import harmonic_mean

from paradraft.core.generation import Output, Request
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.kernels.hardware import loading_on_all_threads, open_backend
from paradraft.models import open_model
from paradraft.speculation.interface import Context, Draft, DrafterSpec, DraftRequest
from paradraft.verifier.native.engine import NativeEngine
from paradraft.verifier.native.loading import load_engine

NUM_DRAFTS = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("--users", type=int, nargs="+", default=[1, 4], metavar="N")
parser.add_argument("--chances", type=float, nargs="+", default=[0.2, 0.5, 0.8], metavar="SHARE")
parser.add_argument("--tokens", type=int, default=128, metavar="N", help="of all users in a turn")
parser.add_argument("--turns", type=int, default=5, metavar="N")
args, hardware, rng = parser.parse_args(), Hardware(), random.Random(0)


class Foresight:
    """It claims a chance of 0.8 whatever its real one."""

    is_available, num_misses, pass_seconds, reading_seconds, reads_beside = True, 0, 0, 0, False
    spec = DrafterSpec(1, (1,), NUM_DRAFTS, 4096)

    def __init__(self, chance: float, texts: dict[int, list[int]]) -> None:
        self._chance, self._texts = chance, texts

    def draft(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [self._guess(one.context, one.num_tokens) for one in requests]

    def extend(self, contexts: Sequence[Context]) -> None: ...

    def await_backlog(self) -> None: ...

    def release(self, sequence_id: int) -> None: ...

    def _guess(self, context: Context, count: int) -> Draft:
        future = self._texts[context.sequence_id][context.anchor :][:count]
        tokens = [one if rng.random() < self._chance else rng.randrange(1000) for one in future]
        return Draft(tokens, [0.8] * len(tokens))


class Answering:
    """One engine's answers, and the time that its steps have taken."""

    def __init__(self, engine: NativeEngine, seeds: range) -> None:
        self.engine, self.seconds = engine, 0.0
        self.texts = {seed: list[int]() for seed in seeds}
        request = Request(prompt=[1], max_tokens=args.tokens // len(seeds), ignore_eos=True)
        for seed in seeds:
            engine.add(seed, replace(request, sampling=Sampling(temperature=10, seed=seed)))

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.texts.values()))

    def step(self) -> None:
        outputs, began = list[Output](), time.perf_counter()
        self.engine.step(outputs.extend)
        self.seconds += time.perf_counter() - began
        for output in outputs:
            self.texts[output.sequence_id] += output.tokens


def answer_abreast(engines: Sequence[NativeEngine], seeds: range) -> list[Answering]:
    """The one that lags takes the next step, since a shared host's pace changes within seconds."""
    runs = [Answering(engine, seeds) for engine in engines]
    while unfinished := [run for run in runs if run.engine.num_unfinished]:
        min(unfinished, key=lambda run: run.num_tokens).step()
    return runs


def load() -> NativeEngine:
    with loading_on_all_threads(hardware):
        return load_engine(
            open_model(args.model), EngineSettings(max_model_len=4096), open_backend(hardware)
        )


@cache
def plain_texts(seeds: range) -> dict[int, list[int]]:
    return answer_abreast([plain], seeds)[0].texts


def compare(users: int, chance: float, fixed_length: int | None, num_turns: int) -> list[float]:
    """Each turn's speed over plain decoding's. The controller starts afresh."""
    texts, gains = dict[int, list[int]](), []
    drafting.driver.install(Foresight(chance, texts), False, fixed_length=fixed_length)
    for turn in range(num_turns):
        seeds = range(turn * users, (turn + 1) * users)
        texts |= plain_texts(seeds)
        without, with_drafts = answer_abreast([plain, drafting], seeds)
        assert with_drafts.texts == without.texts
        gains.append(without.seconds / with_drafts.seconds)
    return gains


plain, drafting = load(), load()
for users, chance in product(args.users, args.chances):
    first, *later = compare(users, chance, None, args.turns)
    (fixed,) = compare(users, chance, NUM_DRAFTS, 1)
    print(f"{users} users, {chance:.0%} right: {first:.2f} at first,", end=" ")
    print(f"then {harmonic_mean(later):.2f}; {fixed:.2f} at a fixed length", flush=True)
