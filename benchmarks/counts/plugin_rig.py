"""The plugin on a scripted GPU. A few lines stand in for vLLM, whose kernels are too slow here."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace as Fields
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm import SamplingParams

from counts.meter import Counts, counting_uploads, metering
from counts.rigs import MAX_NEW_TOKENS, PATIENT_MS, Setup, Step, backlogs_of_real_rows
from counts.scripted_gpu import SHAPE, ScriptedGpu
from paradraft.bench.random_models import NUM_DRAFTS, drafter_config
from paradraft.verifier.vllm import speculator, worker
from paradraft.verifier.vllm.loading import plan_widths
from paradraft.verifier.vllm.options import WORKER_CLASS

TAPS = drafter_config(SHAPE, "dflash").tap_layers


@contextmanager
def plugin(setup: Setup, address: str) -> Iterator[Step]:
    one_rank = Fields(is_first_rank=True, broadcast_object=lambda drafts: drafts)
    with (
        patch.object(speculator, "get_tp_group", lambda: one_rank),
        counting_uploads(),
        backlogs_of_real_rows(),
    ):
        runner = _Runner(setup, address)
        try:
            yield runner.step
        finally:
            runner.speculator.shutdown()


class _Runner:
    def __init__(self, setup: Setup, address: str) -> None:
        self._setup, self._gpu = setup, ScriptedGpu(takes_time=setup.is_timed)
        self.speculator = speculator.ParadraftSpeculator(
            _configure(setup, address), torch.device("cpu")
        )
        self.speculator.knows_noise = True
        self.req_states = Fields(
            draft_tokens=torch.zeros(setup.batch, NUM_DRAFTS, dtype=torch.long)
        )
        self._texts = {str(number): text for number, text in enumerate(setup.make_prompts())}
        (self._width,) = [
            w for a, b, w in plan_widths(NUM_DRAFTS, 256, 1024) if a <= setup.batch <= b
        ]
        params = SamplingParams(
            temperature=setup.sampling.temperature,
            top_p=setup.sampling.top_p,
            max_tokens=MAX_NEW_TOKENS,
        )
        for request_id, text in self._texts.items():
            request = Fields(req_id=request_id, sampling_params=params, prompt_len=len(text))
            vars(request).update(prefill_token_ids=text, num_computed_tokens=0)
            self.speculator.add_request(0, request)
        self.speculator.propose(*self._verify([*map(list, self._texts.values())], is_prompt=True))

    def step(self) -> Counts:
        plan = Fields(
            num_scheduled_tokens=dict.fromkeys(self._texts, 1 + self._width),
            scheduled_spec_decode_tokens=dict.fromkeys(self._texts, [-1] * self._width),
        )
        with metering(is_timed=self._setup.is_timed) as counts:
            worker.Worker._settle(Fields(model_runner=self))
            num_rows = worker.narrow(plan, self.speculator.widths).num_scheduled_tokens
        pairs = zip(self._texts.items(), self.req_states.draft_tokens.tolist(), strict=True)
        rows = [[text[-1], *draft][: num_rows[request_id]] for (request_id, text), draft in pairs]
        arguments = self._verify(rows, is_prompt=False)
        with metering(is_timed=self._setup.is_timed) as more:
            self.speculator.propose(*arguments, num_speculative_tokens=self._width)
        counts.update(more, tokens=int(arguments[5].sum()), rows=arguments[0].num_tokens)
        return counts

    def _verify(self, rows: list[list[int]], *, is_prompt: bool) -> tuple[Any, ...]:
        """Runs a step, and gives the arguments of `propose`."""
        texts, sizes = [*self._texts.values()], np.array([*map(len, rows)])
        bounds = np.cumsum([0, *sizes])
        positions = np.concatenate(
            [
                np.arange(n) + (0 if is_prompt else len(text) - 1)
                for text, n in zip(texts, sizes, strict=True)
            ]
        )
        drawn, counts = self._gpu.verify(positions[-1024:]).tolist(), []
        for text, own, first in zip(texts, rows, bounds[:-1], strict=True):
            news = drawn[:1] if is_prompt else drawn[first : first + len(own)]
            counts.append(
                next(i + 1 for i, t in enumerate(news) if own[i + 1 : i + 2] != [t] or is_prompt)
            )
            text += news[: counts[-1]]
        batch = Fields(
            req_ids=[*self._texts],
            num_reqs=len(rows),
            num_tokens=len(positions),
            idx_mapping=torch.arange(len(rows)),
            positions=torch.tensor(positions),
            input_ids=torch.tensor([token for own in rows for token in own], dtype=torch.int32),
            query_start_loc=torch.tensor(bounds, dtype=torch.int32),
            query_start_loc_np=bounds,
            num_draft_tokens_per_req=None if is_prompt else sizes - 1,
            is_prefilling_np=np.full(len(rows), is_prompt),
            has_structured_output_reqs=False,
        )
        taps = [torch.zeros(len(positions), SHAPE["hidden_size"], dtype=torch.bfloat16)] * len(TAPS)
        num_sampled, last = torch.tensor(counts), torch.tensor([text[-1:] for text in texts])
        num_rejected = (torch.tensor(sizes) - num_sampled) * (not is_prompt)
        return (
            batch,
            None,
            None,
            None,
            taps,
            num_sampled,
            num_rejected,
            last,
            None,
            None,
            batch.idx_mapping,
        )


def _configure(setup: Setup, address: str) -> Fields:
    options = {"drafter_address": address, "draft_timeout_ms": PATIENT_MS, "tap_layers": TAPS}
    options |= {
        "transport": setup.transport,
        "lookup": setup.is_timed,
        "fixed_length": not setup.is_timed,
    }
    model = Fields(model="", max_model_len=SHAPE["max_position_embeddings"])
    model.get_vocab_size = lambda: SHAPE["vocab_size"]
    model.get_hidden_size = lambda: SHAPE["hidden_size"]
    options["state_cache_bytes"] = 2**27
    return Fields(
        speculative_config=Fields(num_speculative_tokens=NUM_DRAFTS, speculator_options=options),
        model_config=model,
        cache_config=Fields(enable_prefix_caching=True),
        parallel_config=Fields(worker_cls=WORKER_CLASS),
        scheduler_config=Fields(max_num_batched_tokens=2048),
    )
