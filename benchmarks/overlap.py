"""Whether a drafter's time can be hidden behind the verifier's, on shared cores or on its own.

Halves: two engines have half of the batch each, and one drafts while the other verifies.
Ahead: for one sequence, the drafter goes on during the step, as if all of its draft would hold.
"""

import argparse
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, cast
from unittest.mock import patch

from paradraft.core.generation import Request
from paradraft.core.settings.engine import DEFAULT_MODEL, EngineSettings, Hardware
from paradraft.core.threads import run_together
from paradraft.drafter.loading import load_drafter
from paradraft.kernels.hardware import open_backend
from paradraft.models import open_model
from paradraft.speculation.interface import Draft, Drafter, DraftRequest
from paradraft.text.prompt_files import read_prompts
from paradraft.text.served_model import ServedModel
from paradraft.verifier.native.loading import load_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path)
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--drafter", default="bundled", metavar="SOURCE")
parser.add_argument("--users", type=int, nargs="+", default=[1, 2, 4, 8], metavar="N")
parser.add_argument("--threads", type=int, default=2, metavar="N", help="of each of the two")
parser.add_argument("--drafts", type=int, default=2, metavar="N")
parser.add_argument("--tokens", type=int, default=64, metavar="N")
parser.add_argument("--turns", type=int, default=5, metavar="N")
args, ids, verifiers_cores = parser.parse_args(), count(), threading.Lock()
model, hardware = open_model(args.model), Hardware(threads=args.threads)
prompts = [*map(ServedModel(model).encode_chat, read_prompts(args.prompts, None))]


class Ahead:
    """No drafter can take a guess back. So each longer draft is made off the clock, and what it
    would have cost is spent again: on the clock after a miss, and beside every step."""

    def __init__(self, drafter: Drafter, twin: Drafter) -> None:
        self.unclocked, self.num_hits, self.num_rounds = 0.0, 0, 0
        self._drafter, self._twin, self._beside = drafter, twin, ThreadPoolExecutor(1)
        self._going: Future[Sequence[Draft]] | None = None
        self._guessed: Sequence[int] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drafter, name)

    def extend(self, contexts: Any) -> None:
        self._wait()
        self._drafter.extend(contexts)
        self._twin.extend(contexts)

    def draft(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        (request,), length = requests, args.drafts
        self._wait()
        began, context = time.perf_counter(), request.context
        (long,) = self._drafter.draft([request._replace(num_tokens=2 * length + 1)])
        is_hit = [*context.next_tokens] == [*self._guessed[: length + 1]]
        tokens = self._guessed[length + 1 :] if is_hit else long.tokens[:length]
        self._guessed = [*tokens, *long.tokens[length:]]
        self.unclocked += (time.perf_counter() - began) * (
            1 if is_hit else (length + 1) / (2 * length + 1)
        )
        self.num_hits, self.num_rounds = self.num_hits + is_hit, self.num_rounds + 1
        self._going = self._beside.submit(
            self._twin.draft, [request._replace(num_tokens=length + 1)]
        )
        return [Draft(tokens, [1] * len(tokens)).cut(request.num_tokens)]

    def _wait(self) -> None:
        if self._going:
            self._going.result()


class Side:
    """An engine and its drafter, each with threads of its own."""

    def __init__(self) -> None:
        backend = open_backend(hardware)
        self.engine = load_engine(model, EngineSettings(max_model_len=1024), backend)
        self.drafter = load_drafter(args.drafter, model, open_backend(hardware))
        patch.object(backend, "working", partial(_in_turn, backend.working)).start()

    def begin(self, drafter: Drafter | None, own_prompts: Sequence[list[int]]) -> None:
        """Until the verifier and the drafter have read every prompt."""
        self.engine.driver.install(drafter, use_lookup=False, fixed_length=args.drafts)
        for prompt in own_prompts:
            self.engine.add(
                next(ids), Request(prompt=prompt, max_tokens=args.tokens, ignore_eos=True)
            )
        scheduler = self.engine.scheduler
        while scheduler.num_prompts or (
            drafter and not all(one.draft.tokens for one in scheduler.running)
        ):
            self.engine.step(len)

    def finish(self) -> None:
        while self.engine.num_unfinished:
            self.engine.step(len)


@contextmanager
def _in_turn(working: Callable[[], Any]) -> Iterator[None]:
    with verifiers_cores, working():
        yield


def measure_speed(*sides: Side, ahead: Ahead | None = None) -> float:
    tokens = -sum(side.engine.stats.generation_tokens for side in sides)
    began = time.perf_counter() - (ahead.unclocked if ahead else 0)
    run_together([side.finish for side in sides])
    seconds = time.perf_counter() - (ahead.unclocked if ahead else 0) - began
    return (tokens + sum(side.engine.stats.generation_tokens for side in sides)) / seconds


first, second = Side(), Side()
for users in args.users:
    speeds, plain, ahead = [], [], Ahead(first.drafter, second.drafter)
    for turn in range(args.turns):
        batch = prompts[turn * users :][:users]
        first.begin(None, batch)
        plain.append(measure_speed(first))
        first.begin(first.drafter, batch)
        in_turn = measure_speed(first)
        if users == 1:
            first.begin(cast(Drafter, ahead), batch)
            speeds.append((in_turn, measure_speed(first, ahead=ahead)))
        else:
            first.begin(first.drafter, batch[::2])
            second.begin(second.drafter, batch[1::2])
            speeds.append((in_turn, measure_speed(first, second)))
    way = f"ahead, right in {ahead.num_hits / ahead.num_rounds:.0%}" if users == 1 else "halves"
    usual, ratio = median(one for one, _ in speeds), median(new / old for old, new in speeds)
    print(
        f"{users} users: plain {median(plain):.1f}, in turn {usual:.1f}; {way}: {ratio:.2f}x",
        flush=True,
    )
