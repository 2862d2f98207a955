"""Whether the controller learns what drafted rows cost, which with experts is far from nothing.

A random model has no drafter. This one knows the text, costs no time, and errs at a given rate.
"""

import argparse
import random
import time
from collections.abc import Sequence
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


def time_answers(engine: NativeEngine, texts: dict[int, list[int]], seeds: range) -> float:
    outputs: list[Output] = []
    for seed in seeds:
        sampling, count = Sampling(temperature=10, seed=seed), args.tokens // len(seeds)
        engine.add(
            seed,
            Request(
                prompt=[1],
                max_tokens=count,
                sampling=sampling,
                ignore_eos=True,
            ),
        )
    began = time.perf_counter()
    while engine.num_unfinished:
        engine.step(outputs.extend)
    seconds = time.perf_counter() - began
    for seed in seeds:
        text = [
            token for output in outputs if output.sequence_id == seed for token in output.tokens
        ]
        assert texts.setdefault(seed, text) == text
    return seconds


def load() -> NativeEngine:
    with loading_on_all_threads(hardware):
        return load_engine(
            open_model(args.model), EngineSettings(max_model_len=4096), open_backend(hardware)
        )


def compare(users: int, chance: float, fixed_length: int | None, num_turns: int) -> list[float]:
    """Each turn's speed over plain decoding's. The controller starts afresh."""
    texts, gains = dict[int, list[int]](), []
    drafting.driver.install(Foresight(chance, texts), False, fixed_length=fixed_length)
    for turn in range(num_turns):
        seeds = range(turn * users, (turn + 1) * users)
        gains.append(time_answers(plain, texts, seeds) / time_answers(drafting, texts, seeds))
    return gains


plain, drafting = load(), load()
for users, chance in product(args.users, args.chances):
    first, *later = compare(users, chance, None, args.turns)
    (fixed,) = compare(users, chance, NUM_DRAFTS, 1)
    print(f"{users} users, {chance:.0%} right: {first:.2f} at first,", end=" ")
    print(f"then {harmonic_mean(later):.2f}; {fixed:.2f} at a fixed length", flush=True)
