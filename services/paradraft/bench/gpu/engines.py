"""Whole steps of the engine. Drafts pay if a step's tokens grow by more than its time."""

from functools import partial
from itertools import count, islice

from paradraft.bench import random_models
from paradraft.bench.gpu.cases import Shape, count_cache_bytes, count_round_bytes
from paradraft.bench.gpu.table import BATCHES, Case, Table
from paradraft.bench.gpu.transfers import connect, drafter_worker
from paradraft.bench.random_models import NUM_DRAFTS
from paradraft.core.errors import UserError
from paradraft.core.generation import Output, Request
from paradraft.core.sampling import Sampling
from paradraft.kernels.backend import Backend, blocks_for
from paradraft.speculation.interface import Drafter
from paradraft.verifier.native.engine import NativeEngine

TEMPERATURE = 4  # at which the shared noise makes even a random drafter right most of the time
MAX_ROWS = 1024
MAX_STEPS_TO_SETTLE = 40  # in which the engine reads its prompts, and the drafter catches up


def time_engines(shape: Shape, context: int, backend: Backend, table: Table) -> None:
    """They share one model and write over each other's keys, which changes no time."""
    max_tokens = (MAX_STEPS_TO_SETTLE + table.num_runs + 1) * (1 + NUM_DRAFTS)
    length, sequence_ids = context + max_tokens, count()
    shape = shape | {"max_position_embeddings": length}  # which sizes a drafter's cache
    model = random_models.verifier(shape, backend, max(BATCHES) * blocks_for(length))
    local = random_models.local_drafter(shape, "dflash", backend)
    cache_bytes = count_cache_bytes(model.config, backend, context)

    def case(drafter: Drafter | None, batch: int) -> Case:
        engine = NativeEngine(
            model,
            eos_tokens=frozenset(),
            max_model_len=length,
            max_sequences=batch,
            max_rows=MAX_ROWS,
            caches_prefixes=False,
        )
        engine.driver.install(drafter, use_lookup=False, fixed_length=NUM_DRAFTS)
        for number in islice(sequence_ids, batch):
            sampling = Sampling(TEMPERATURE, seed=number)
            request = Request(prompt=[1] * context, max_tokens=max_tokens, sampling=sampling)
            engine.add(number, request)
        is_step_full = partial(_is_step_full, engine, batch, NUM_DRAFTS if drafter else 0)
        if not any(is_step_full() for _ in range(MAX_STEPS_TO_SETTLE)):
            raise UserError("The drafter did not catch up with the prompts.")

        def work() -> None:
            if not is_step_full():
                raise UserError("A sequence went without its drafts.")

        round_bytes = count_round_bytes(local.config, backend, batch * context) if drafter else 0
        return Case(work, model.weight_bytes + batch * cache_bytes + round_bytes)

    with (
        drafter_worker(shape, backend.device.type) as address,
        connect(address, "ipc", backend.device) as remote,
    ):
        drafters = {"plain": None, "a separate drafter": remote, "a drafter in its process": local}
        table.add({f"The engine, {name}": partial(case, one) for name, one in drafters.items()})


def _is_step_full(engine: NativeEngine, batch: int, num_drafts: int) -> bool:
    """Takes one, and tells if it verified so many drafts of every sequence."""
    outputs: list[Output] = []
    engine.step(outputs.extend)
    return [output.num_draft_tokens for output in outputs] == [num_drafts] * batch
