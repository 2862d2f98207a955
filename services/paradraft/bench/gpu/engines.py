"""Whole steps of the engine. Drafts pay if a step's tokens grow by more than its time."""

from functools import partial
from itertools import count

from paradraft.bench import random_models
from paradraft.bench.gpu.cases import Shape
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
STEPS_TO_SETTLE = 4  # after the prompts, whose states travel beside the steps


def time_engines(shape: Shape, context: int, backend: Backend, table: Table) -> None:
    """They share one model and write over each other's keys, which changes no time."""
    num_prompt_steps = max(BATCHES) * (1 + context // MAX_ROWS)
    max_tokens = (num_prompt_steps + STEPS_TO_SETTLE + table.num_runs + 2) * (1 + NUM_DRAFTS)
    model = random_models.verifier(shape, backend, max(BATCHES) * blocks_for(context + max_tokens))
    sequence_ids = count()

    def case(drafter: Drafter | None, batch: int) -> Case:
        engine = NativeEngine(
            model,
            eos_tokens=frozenset(),
            max_model_len=context + max_tokens,
            max_sequences=batch,
            max_rows=MAX_ROWS,
            caches_prefixes=False,
        )
        engine.driver.install(drafter, use_lookup=False, fixed_length=NUM_DRAFTS)
        for _, number in zip(range(batch), sequence_ids, strict=False):
            sampling = Sampling(TEMPERATURE, seed=number)
            request = Request(prompt=[1] * context, max_tokens=max_tokens, sampling=sampling)
            engine.add(number, request)
        while engine.scheduler.num_prompts:
            engine.step(list)
        for _ in range(STEPS_TO_SETTLE):
            engine.step(list)
        work = partial(_step, engine, batch * NUM_DRAFTS if drafter else 0)
        return Case(work, model.weight_bytes)

    local = random_models.local_drafter(shape, "dflash", backend)
    with (
        drafter_worker(shape, backend.device.type) as address,
        connect(address, "ipc", backend.device) as remote,
    ):
        drafters = {"plain": None, "a separate drafter": remote, "a drafter in its process": local}
        table.add({f"The engine, {name}": partial(case, one) for name, one in drafters.items()})


def _step(engine: NativeEngine, num_drafts: int) -> None:
    outputs: list[Output] = []
    engine.step(outputs.extend)
    if (found := sum(output.num_draft_tokens for output in outputs)) != num_drafts:
        raise UserError(f"The step verified {found} draft tokens, and not {num_drafts}.")
