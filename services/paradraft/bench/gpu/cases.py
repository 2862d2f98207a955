"""The verifier's steps and the drafter's rounds."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from paradraft.bench import random_models
from paradraft.bench.gpu.table import BATCHES, Case, Table
from paradraft.bench.random_models import NUM_DRAFTS
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import EMBEDDING, tensor_shapes
from paradraft.drafter.config import Algorithm, DrafterConfig
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend, Span, blocks_for
from paradraft.models.spec import ModelSpec
from paradraft.speculation.interface import Context, Drafter, DraftRequest
from paradraft.speculation.states import STATE_DTYPE, StateRows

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
    cache_bytes = count_cache_bytes(model.config, backend, context)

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
    drafter = random_models.local_drafter(shape, algorithm, backend)
    cases = RoundCases(drafter, drafter.config, context, backend, table)
    name = f"Round of {algorithm}, {cases.context} tokens"
    table.add({f"{name}, {way}": partial(cases.make, SAMPLINGS[way]) for way in SAMPLINGS})


class RoundCases:
    def __init__(
        self, drafter: Drafter, config: DrafterConfig, context: int, backend: Backend, table: Table
    ) -> None:
        self.context = min(context, config.max_context)
        self._drafter, self._config, self._backend = drafter, config, backend
        # Each round adds rows, so the middle one has that context.
        self._num_first_rows = max(1, self.context - table.num_runs * ROWS_A_ROUND // 2)
        shape = self.context, len(config.tap_layers), config.state_width
        self._states = torch.randn(shape, device=backend.device).to(STATE_DTYPE)
        self._ends: list[int] = []  # by sequence

    def make(self, sampling: Sampling, batch: int) -> Case:
        own = range(len(self._ends), len(self._ends) + batch)
        self._ends += [0] * batch
        for sequence_id in own:
            self._drafter.extend([self._add_rows(sequence_id, self._num_first_rows)])
            self._drafter.await_backlog()

        def work() -> None:
            news = [self._add_rows(sequence_id, ROWS_A_ROUND) for sequence_id in own]
            drafts = self._drafter.draft([DraftRequest(one, NUM_DRAFTS, sampling) for one in news])
            if not all(draft.tokens for draft in drafts):
                raise UserError("The drafter did not answer, or its cache is full.")

        return Case(work, count_round_bytes(self._config, self._backend, batch * self.context))

    def _add_rows(self, sequence_id: int, num_rows: int) -> Context:
        start = self._ends[sequence_id]
        self._ends[sequence_id] += num_rows
        return Context(sequence_id, start, StateRows(self._states, range(num_rows)), [1] * num_rows)


def _step(model: LanguageModel, spans: list[Span], taps: Sequence[int], sampling: Sampling) -> None:
    num_rows = sum(span.num_rows for span in spans)
    with model.backend.working():
        states, _ = model.forward([1] * num_rows, spans, taps)
        model.draw(states, list(map(sampling.draw_at, range(num_rows)))).tolist()


def count_cache_bytes(config: ModelSpec, backend: Backend, num_tokens: int) -> int:
    return blocks_for(num_tokens) * backend.unit_bytes(config).blocks


def count_round_bytes(config: DrafterConfig, backend: Backend, num_tokens: int) -> int:
    """Of weights, and of the keys and values of that many tokens. EAGLE-3 has a pass a draft."""
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(config).items()}
    for table in (EMBEDDING, "markov_head.markov_w1.weight"):  # only a few rows are read
        sizes.pop(table, None)
    outside = sizes.pop("fc.weight") + NUM_DRAFTS * sizes.pop("markov_head.markov_w2.weight", 0)
    num_passes = NUM_DRAFTS if config.algorithm == "eagle3" else 1
    num_weights = outside + num_passes * sum(sizes.values())
    cache_bytes = num_passes * count_cache_bytes(config.decoder, backend, num_tokens)
    return int(num_weights * backend.quantized().bytes_per_weight("BF16")) + cache_bytes
