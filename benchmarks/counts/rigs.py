"""The native engine and the plugin on a scripted GPU, each with a drafter in another process."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple
from unittest.mock import patch

import torch

from counts.meter import Counts, metering
from counts.scripted_gpu import SHAPE, ScriptedGpu
from paradraft.bench import random_models
from paradraft.bench.gpu.isolation import spawn
from paradraft.core.generation import Request, Transport
from paradraft.core.sampling import Sampling
from paradraft.drafter.config import Algorithm
from paradraft.drafter.worker import DrafterService, serving
from paradraft.kernels.backend import blocks_for
from paradraft.speculation.sources import context_sync
from paradraft.verifier.native.engine import NativeEngine

PATIENT_MS = 60_000
MAX_NEW_TOKENS = 4000


class Setup(NamedTuple):
    """A timed run has the length controller and lookup. A counted one always verifies a block."""

    batch: int
    is_timed: bool = False
    context: int = 256
    sampling: Sampling = Sampling()
    transport: Transport = "ipc"

    def make_prompts(self) -> list[list[int]]:
        rng = random.Random(0)
        shared = [rng.randrange(1, SHAPE["vocab_size"]) for _ in range(self.context)]
        return [[*shared, 1 + number] for number in range(self.batch)]


class Drafting(NamedTuple):
    address: str
    take_counts: Callable[[], Counts]  # of the rounds since the last call


Step = Callable[[], Counts]


@contextmanager
def drafter_process(algorithm: Algorithm, *, is_timed: bool) -> Iterator[Drafting]:
    process, pipe = spawn(partial(_serve, algorithm, is_timed))
    try:
        yield Drafting(pipe.recv(), lambda: pipe.send(None) or pipe.recv())
    finally:
        process.kill()
        process.join()


@contextmanager
def native_engine(setup: Setup, address: str) -> Iterator[Step]:
    gpu, length = ScriptedGpu(takes_time=setup.is_timed), setup.context + MAX_NEW_TOKENS + 1
    with gpu.installed(), backlogs_of_real_rows():
        model = random_models.verifier(SHAPE, gpu.backend, setup.batch * blocks_for(length) + 16)
        gpu.follow(model)
        engine = NativeEngine(
            model, eos_tokens=frozenset(), max_model_len=length, max_sequences=128, max_rows=1024
        )
        with closing(engine.driver):
            engine.driver.connect(
                address,
                model="",
                fingerprint=("", ""),
                layers=range(SHAPE["num_hidden_layers"]),
                device=gpu.backend.device,
                lookup=setup.is_timed,
                timeout_ms=PATIENT_MS,
                transport=setup.transport,
                fixed_length=None if setup.is_timed else random_models.NUM_DRAFTS,
            )
            for number, prompt in enumerate(setup.make_prompts()):
                request = Request(prompt=prompt, max_tokens=MAX_NEW_TOKENS, sampling=setup.sampling)
                engine.add(number, request)
                engine.step(list)

            def step() -> Counts:
                before = engine.stats.generation_tokens
                with metering(is_timed=setup.is_timed) as counts:
                    engine.step(list)
                counts["tokens"] = engine.stats.generation_tokens - before
                return counts

            yield step


def backlogs_of_real_rows() -> AbstractContextManager[object]:
    narrowing = random_models.QWEN3_8B["hidden_size"] // SHAPE["hidden_size"]
    return patch.object(
        context_sync, "MAX_DIRECT_BYTES", context_sync.MAX_DIRECT_BYTES // narrowing
    )


def _serve(algorithm: Algorithm, is_timed: bool, parent: Connection) -> None:
    torch.set_num_threads(1)
    gpu, totals, answer = (
        ScriptedGpu(takes_time=is_timed),
        Counts(),
        DrafterService._draft_by_shortcut,
    )

    def metered(service: DrafterService, data: bytes) -> bytes:
        with metering(is_timed=is_timed) as counts:
            reply = answer(service, data)
        totals.update(counts, rounds=1)
        return reply

    with gpu.installed(), patch.object(DrafterService, "_draft_by_shortcut", metered):
        drafter = random_models.local_drafter(SHAPE, algorithm, gpu.backend)
        drafter.network.store_context = lambda rows: None  # a prompt's, which no graph holds
        with serving(drafter, "127.0.0.1", 0) as address:
            parent.send(address)
            while parent.recv() is None:
                parent.send(totals)
                totals.clear()
