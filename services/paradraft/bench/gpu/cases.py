"""The verifier's steps and the drafter's rounds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count, islice, product
from typing import Any

import torch

from paradraft.bench import random_models
from paradraft.bench.gpu.table import BATCHES, Case, Table
from paradraft.bench.random_models import NUM_DRAFTS
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import EMBEDDING, tensor_shapes
from paradraft.drafter.config import Algorithm, DrafterConfig
from paradraft.drafter.local import LocalDrafter
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend, Span, blocks_for
from paradraft.speculation.interface import STATE_DTYPE, Context, DraftRequest

ROWS_A_ROUND = 4  # that are new to the drafter, for each sequence
SAMPLINGS = {"greedy": Sampling(), "sampled": Sampling(temperature=0.7, top_p=0.95)}
STEPS = {"Plain step": 1, f"Step with {NUM_DRAFTS} drafts": 1 + NUM_DRAFTS}

Shape = dict[str, Any]


def time_steps(shape: Shape, context: int, backend: Backend, table: Table) -> None:
    own_blocks = blocks_for(context + 1 + NUM_DRAFTS)
    model = random_models.verifier(shape, backend, max(BATCHES) * own_blocks)
    blocks = [range(i * own_blocks, (i + 1) * own_blocks) for i in range(max(BATCHES))]
    taps = random_models.drafter_config(shape, "dflash").tap_layers
    with backend.working():
        for own in blocks:
            model.forward([1] * context, [Span(own, 0, 0, context)])
    cache_bytes = blocks_for(context) * backend.bytes_per_block(model.config)

    def case(num_rows: int, sampling: Sampling, batch: int) -> Case:
        spans = [Span(own, context, context, num_rows) for own in blocks[:batch]]
        work = partial(_step, model, spans, taps if num_rows > 1 else (), sampling)
        return Case(work, model.weight_bytes + batch * cache_bytes)

    table.add(
        {
            f"{step}, {context} tokens, {way}": partial(case, STEPS[step], SAMPLINGS[way])
            for step, way in product(STEPS, SAMPLINGS)
        }
    )


def time_rounds(
    shape: Shape, algorithm: Algorithm, context: int, backend: Backend, table: Table
) -> None:
    drafter = LocalDrafter(
        random_models.drafter(shape, algorithm, backend), random_models.RandomModel(shape), backend
    )
    context, sequence_ids = min(context, drafter.spec.max_context), count()
    states, ends = random_states(shape, algorithm, context, backend), defaultdict[int, int](int)

    def news(sequence_id: int, num_rows: int) -> Context:
        ends[sequence_id] += num_rows
        return Context(sequence_id, ends[sequence_id] - num_rows, states[:num_rows], [1] * num_rows)

    def case(sampling: Sampling, batch: int) -> Case:
        own = list(islice(sequence_ids, batch))
        for sequence_id in own:  # each round adds rows, so the middle one has that context
            drafter.extend(
                [news(sequence_id, max(1, context - table.num_runs * ROWS_A_ROUND // 2))]
            )

        def work() -> None:
            asked = [DraftRequest(news(i, ROWS_A_ROUND), NUM_DRAFTS, sampling) for i in own]
            if not all(draft.tokens for draft in drafter.draft(asked)):
                raise MemoryError("The drafter's cache is full.")

        return Case(work, _count_round_bytes(drafter.config, backend, batch * context))

    name = f"Round of {algorithm}, {context} tokens"
    table.add({f"{name}, {way}": partial(case, SAMPLINGS[way]) for way in SAMPLINGS})


def random_states(shape: Shape, algorithm: Algorithm, rows: int, backend: Backend) -> torch.Tensor:
    num_taps = len(random_models.drafter_config(shape, algorithm).tap_layers)
    return torch.randn(rows, num_taps, shape["hidden_size"]).to(backend.device, STATE_DTYPE)


def _step(model: LanguageModel, spans: list[Span], taps: Sequence[int], sampling: Sampling) -> None:
    num_rows = sum(span.num_rows for span in spans)
    with model.backend.working():
        states, _ = model.forward([1] * num_rows, spans, taps)
        model.draw(states, list(map(sampling.draw_at, range(num_rows)))).tolist()


def _count_round_bytes(config: DrafterConfig, backend: Backend, num_tokens: int) -> int:
    """Of weights, and of the keys and values of that many tokens. EAGLE-3 has a pass a draft."""
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(config).items()}
    for table in (EMBEDDING, "markov_head.markov_w1.weight"):  # only a few rows are read
        sizes.pop(table, None)
    outside = sizes.pop("fc.weight") + NUM_DRAFTS * sizes.pop("markov_head.markov_w2.weight", 0)
    num_passes = NUM_DRAFTS if config.algorithm == "eagle3" else 1
    num_weights = outside + num_passes * sum(sizes.values())
    cache_bytes = num_passes * blocks_for(num_tokens) * backend.bytes_per_block(config.decoder)
    return int(num_weights * backend.quantized().bytes_per_weight("BF16")) + cache_bytes
