"""`make bench-gpu`: a step, a round and a transfer, with random weights at Qwen3-8B's shape.

It downloads nothing, and needs only torch, Triton, gRPC, safetensors and psutil.
"""

import argparse
import logging
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, get_args

import torch

from paradraft.bench import random_models
from paradraft.core.errors import UserError
from paradraft.core.generation import Transport
from paradraft.core.sampling import GREEDY, Sampling
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.config import Algorithm
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend, Span, blocks_for
from paradraft.kernels.hardware import open_backend
from paradraft.rpc.tensor_link import identify, why_no_link
from paradraft.speculation.interface import NO_DRAFT, STATE_DTYPE, Context, Draft, DraftRequest
from paradraft.speculation.remote.client import RemoteDrafter

BATCHES = (1, 8, 32)
CONTEXT = 512
ROWS_A_ROUND = 4  # that are new to the drafter, for each sequence
WARM_UPS = 3

Shape = dict[str, Any]
Cases = dict[tuple[str, int], Callable[[], object]]  # by row and batch


def time_steps(shape: Shape, backend: Backend, repeats: int) -> None:
    own_blocks = blocks_for(CONTEXT + 1 + random_models.NUM_DRAFTS)
    model = random_models.verifier(shape, backend, max(BATCHES) * own_blocks)
    tables = [range(i * own_blocks, (i + 1) * own_blocks) for i in range(max(BATCHES))]
    taps = random_models.drafter_config(shape, "dflash").tap_layers
    for table in tables:
        _step(model, [Span(table, 0, 0, CONTEXT)], ())

    def case(batch: int, rows: int) -> Callable[[], object]:
        spans = [Span(table, CONTEXT, CONTEXT, rows) for table in tables[:batch]]
        return lambda: _step(model, spans, taps if rows > 1 else ())

    kinds = {
        "Plain step": 1,
        f"Step with {random_models.NUM_DRAFTS} drafts": 1 + random_models.NUM_DRAFTS,
    }
    _report({(name, n): case(n, rows) for name, rows in kinds.items() for n in BATCHES}, repeats)


def time_rounds(shape: Shape, algorithm: Algorithm, backend: Backend, repeats: int) -> None:
    drafter = LocalDrafter(
        random_models.drafter(shape, algorithm, backend), random_models.RandomModel(shape), backend
    )
    ends = [0] * max(BATCHES)

    def news(sequence_id: int, num_rows: int) -> Context:
        start, ends[sequence_id] = ends[sequence_id], ends[sequence_id] + num_rows
        return Context(sequence_id, start, states[:num_rows], [1] * num_rows)

    def case(batch: int) -> Callable[[], object]:
        return lambda: drafter.draft([_ask(news(i, ROWS_A_ROUND)) for i in range(batch)])

    states = _random_states(shape, algorithm, CONTEXT, backend)
    with backend.working():
        drafter.extend([news(sequence_id, CONTEXT) for sequence_id in range(max(BATCHES))])
    _report({(f"Round of {algorithm}", batch): case(batch) for batch in BATCHES}, repeats)


def time_transfers(shape: Shape, backend: Backend, repeats: int) -> None:
    """A round whose drafter only puts the states on its device, which is the last GPU."""
    is_cuda, states = (
        backend.device.type == "cuda",
        _random_states(shape, "dflash", ROWS_A_ROUND, backend),
    )
    other = f"cuda:{torch.cuda.device_count() - 1}" if is_cuda else "cpu"
    obstacle = why_no_link(identify(backend.device), identify(torch.device(other)))
    with _idle_worker(shape, other) as address:
        for transport in get_args(Transport):
            if transport == "nccl" and obstacle:
                print(f"Transfer by nccl: not timed, since {obstacle}")
                continue
            drafter = RemoteDrafter(
                address,
                model="",
                fingerprint=("", ""),
                layers=range(shape["num_hidden_layers"]),
                round_seconds=30,
                transport=transport,
                device=backend.device,
            )
            with closing(drafter):
                drafter.connect()
                if transport == "nccl" and not drafter.has_link:
                    raise SystemExit("The link for nccl could not be set up.")
                requests = [
                    _ask(Context(i, 0, states, [1] * len(states))) for i in range(max(BATCHES))
                ]
                name = f"Transfer by {transport}"
                _report({(name, n): partial(drafter.draft, requests[:n]) for n in BATCHES}, repeats)
                if drafter.num_misses:
                    raise SystemExit(f"{name} failed, so its figures mean nothing.")


class _IdleDrafter(LocalDrafter):
    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        states = torch.cat([request.context.states for request in requests])
        states.to(self.network.backend.device)[0, 0, 0].item()
        return [NO_DRAFT] * len(requests)


@contextmanager
def _idle_worker(shape: Shape, device: str) -> Iterator[str]:
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(
        target=_idle, args=(shape, device, theirs)
    )
    worker.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        worker.kill()
        worker.join()


def _idle(shape: Shape, device: str, parent: Connection) -> None:
    backend = open_backend(Hardware(device=device))
    drafter = _IdleDrafter(
        random_models.drafter(shape, "dflash", backend), random_models.RandomModel(shape), backend
    )
    with serving(drafter, "127.0.0.1", 0) as address:
        parent.send(address)
        parent.poll(None)


def _step(model: LanguageModel, spans: list[Span], taps: Sequence[int]) -> None:
    num_rows = sum(span.num_rows for span in spans)
    with model.backend.working():
        states, _ = model.forward([1] * num_rows, spans, taps)
        model.backend.sample(model.logits(states), [GREEDY] * num_rows).tolist()


def _ask(context: Context) -> DraftRequest:
    return DraftRequest(context, random_models.NUM_DRAFTS, Sampling())


def _random_states(shape: Shape, algorithm: Algorithm, rows: int, backend: Backend) -> torch.Tensor:
    num_taps = len(random_models.drafter_config(shape, algorithm).tap_layers)
    return torch.randn(rows, num_taps, shape["hidden_size"]).to(backend.device, STATE_DTYPE)


def _report(cases: Cases, repeats: int) -> None:
    """Medians of interleaved runs. Each case ends by waiting for its result."""
    seconds = {key: list[float]() for key in cases}
    for _ in range(WARM_UPS + repeats):
        for key, work in cases.items():
            began = time.perf_counter()
            work()
            seconds[key].append(time.perf_counter() - began)
    for name in dict.fromkeys(name for name, _ in cases):
        figures = (1000 * median(seconds[name, batch][WARM_UPS:]) for batch in BATCHES)
        print(f"{name:<24}", *(f"{figure:8.2f}" for figure in figures), flush=True)


def run(shape: Shape, device: str, repeats: int) -> None:
    backend = open_backend(Hardware(device=device))
    place = torch.cuda.get_device_name(backend.device) if device != "cpu" else "the CPU"
    print(f"Milliseconds on {place}, with {backend.name} kernels, from {CONTEXT} tokens of context")
    print(f"{'Sequences':<24}", *(f"{batch:8}" for batch in BATCHES))
    time_steps(shape, backend, repeats)
    for algorithm in get_args(Algorithm):
        time_rounds(shape, algorithm, backend, repeats)
    time_transfers(shape, backend, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=30)
    logging.basicConfig()
    try:
        run(random_models.QWEN3_8B, "cuda", parser.parse_args().repeats)
    except UserError as error:
        raise SystemExit(str(error)) from error
