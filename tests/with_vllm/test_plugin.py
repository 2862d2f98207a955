"""The plugin within vLLM's own step: its scheduler, its noise and what it asks of the device."""

import random

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from counts.meter import is_the_same
from counts.on_vllm import count_step, open_vllm
from paradraft.core.sampling import Sampling
from paradraft.kernels.cuda.backend import CudaBackend
from paradraft.verifier.vllm.loading import plan_widths
from paradraft.verifier.vllm.options import draft_widths
from support.drafters import save_random_drafter
from support.models import VOCAB_SIZE, make_backend


@pytest.fixture(scope="module")
def vllm(qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    drafter = save_random_drafter(folder / "drafter", qwen3, "dflash", range(VOCAB_SIZE), 200)
    settings = {"max_model_len": 128, "max_num_seqs": 32}
    with open_vllm(str(qwen3), str(drafter), folder, is_own=False, **settings) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def runner(vllm):
    return vllm.collective_rpc(lambda worker: worker.model_runner)[0]


def generate(vllm, **settings):
    params = SamplingParams(temperature=2, max_tokens=20, ignore_eos=True, **settings)
    return vllm.generate([{"prompt_token_ids": [5, 6, 7]}], params)[0].outputs[0].token_ids


def test_every_backend_can_draw_with_vllms_noise():
    rng, logits = random.Random(0), torch.randn(12, 500, generator=torch.Generator().manual_seed(0))
    seeds = [rng.randrange(-(2**63), 2**63) for _ in logits]
    positions = [rng.randrange(10**5) for _ in logits]
    settings = torch.arange(12), torch.ones(12), torch.tensor(seeds), torch.tensor(positions)
    expected = gumbel_sample(logits, *settings, apply_temperature=True, is_drafting=False).tolist()
    draws = [
        Sampling(1, seed=seed % 2**64, follows_vllm=True).draw_at(position + 1)
        for seed, position in zip(seeds, positions, strict=True)
    ]
    triton = CudaBackend(torch.device("cpu"), torch.float32)
    for backend in (make_backend(), make_backend("torch"), triton):
        with backend.working():
            assert backend.sample(logits, draws).tolist() == expected


@pytest.mark.parametrize("seed", [None, -3])
def test_a_random_drafter_foresees_what_the_noise_decides(vllm, runner, seed):
    accepted = runner.speculator.tracker.stats.accepted_by_source
    before, text = accepted["model"], generate(vllm, seed=seed)
    assert accepted["model"] - before >= 4  # its likeliest tokens would hardly ever hold
    if seed:
        assert text == generate(vllm, seed=seed, extra_args={"speculation": 0})


def test_the_width_changes_under_the_asynchronous_scheduler(vllm, runner, monkeypatch):
    assert vllm.llm_engine.vllm_config.scheduler_config.async_scheduling
    expected, tracker = generate(vllm, seed=1), runner.speculator.tracker
    lengths, rows, prepare = iter([0, 2, 4, 1, 0, 3] * 9), [], runner.prepare_inputs

    def record(plan, *arguments):
        rows.append(plan.total_num_scheduled_tokens)
        return prepare(plan, *arguments)

    monkeypatch.setattr(tracker, "_widths", draft_widths(4))
    monkeypatch.setattr(
        tracker.driver.speculator.policy, "choose_lengths", lambda *_, **__: [next(lengths)]
    )
    monkeypatch.setattr(runner, "prepare_inputs", record)
    assert generate(vllm, seed=1) == expected
    assert rows[1:7] == [1, 3, 5, 2, 1, 5]


def test_vllm_would_capture_a_graph_for_each_width(vllm, monkeypatch):
    config = vllm.llm_engine.vllm_config
    monkeypatch.setattr(
        config.speculative_config, "num_speculative_tokens_per_batch_size", plan_widths(4, 32, 1024)
    )
    assert config.get_decode_cudagraph_query_lens(5) == {5: 29, 3: 30, 2: 31, 1: 32}


def test_a_whole_step_asks_the_same_at_any_batch(vllm):
    alone, many = (count_step(vllm, batch)[0] for batch in (1, 8))
    assert is_the_same(alone, many), (alone, many)
    assert (alone["waits"], alone["state bytes"]) == (2, 0)  # vLLM's own is for a step long over
