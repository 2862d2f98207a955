"""The CUDA backend against plain torch.

`make test-gpu` runs the cases marked `gpu`. `make test-vllm` runs the others, which use the same
kernels, buffers and padding under Triton's interpreter. Nothing is downloaded.
"""

import os
import random
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from paradraft.bench.doctor.run import list_checks, run_checks
from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import EngineSettings
from paradraft.drafter import graphed
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.backend import Span, blocks_for
from paradraft.kernels.cuda import attention, decoder
from paradraft.kernels.cuda.backend import CudaBackend
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.rpc.tensor_link import TensorLink
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import StateRows
from paradraft.verifier.native.loading import load_engine
from support.drafters import ALGORITHMS, save_random_drafter
from support.families import TRAINED, F, L, S, save_family
from support.models import TINY, generate, load_reference, random_tokens, save_tiny_model, source_of
from support.passes import run_in_random_chunks

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # of padding rows

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
# The interpreter takes milliseconds for each program.
SHALLOW = {
    "gemma4-e": {"num_hidden_layers": 2, "layer_types": [F, F], "num_kv_shared_layers": 1},
    "gemma4-moe": {"num_hidden_layers": 2, "layer_types": [S, F]},
    "qwen3.5-moe": {"num_hidden_layers": 2, "layer_types": [L, F], "linear_num_value_heads": 4},
}
SETTINGS = EngineSettings(kv_cache_memory_bytes=2**21)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 2}
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", **window)


@pytest.fixture(autouse=True)
def _few_sizes(monkeypatch):
    monkeypatch.setattr(decoder, "GRAPH_ROWS", (1, 8, 24))
    monkeypatch.setattr(graphed, "BATCHES", (1, 3))
    monkeypatch.setattr(attention, "PARTS_BY_ROWS", {1: 16, 8: 4})  # so that each is captured
    if os.environ.get("TRITON_INTERPRET") == "1":  # which takes milliseconds for each program
        monkeypatch.setattr(attention, "PARTS_BY_ROWS", {1: 2})


def fused(device, dtype=torch.float32):
    return CudaBackend(torch.device(device), dtype)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-3),
        pytest.param("cuda:0", torch.float32, 1e-3, marks=pytest.mark.gpu),
        pytest.param("cuda:0", torch.bfloat16, 0.5, marks=pytest.mark.gpu),
    ],
)
def test_ragged_batches_give_the_logits_and_taps_of_transformers(model, device, dtype, tolerance):
    rng, ours = (
        random.Random(0),
        load_engine(source_of(model), SETTINGS, fused(device, dtype)).model,
    )
    texts, blocks = [random_tokens(rng, 80) for _ in range(2)], rng.sample(range(6), 6)
    expected = load_reference(model)(torch.tensor(texts), output_hidden_states=True)
    done = [0, 0]
    for counts in [(45, 30), (1, 0), (3, 2), (12, 11), (5, 1)]:  # beyond, at and between the sizes
        own = [(i, done[i], done[i] + count) for i, count in enumerate(counts) if count]
        spans = [Span(blocks[3 * i :][: blocks_for(b)], a, a, b - a) for i, a, b in own]
        with ours.backend.working():
            states, taps = ours.forward([t for i, a, b in own for t in texts[i][a:b]], spans, [2])
            actual = ours.logits(states), taps[:, 0]
        for found, truth in zip(actual, (expected.logits, expected.hidden_states[2]), strict=True):
            rows = torch.cat([truth[i, a:b] for i, a, b in own])
            torch.testing.assert_close(
                found.cpu().float(), rows, atol=tolerance, rtol=tolerance / 5
            )
        done = list(map(sum, zip(done, counts, strict=True)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["ministral3", "phi4-mini", "gemma4-e", "gemma4-moe", "qwen3.5-moe"]
)
def test_each_familys_operations_give_the_logits_of_transformers(tmp_path, device, name):
    rng, folder = (
        random.Random(0),
        save_family(tmp_path, name, **SHALLOW.get(name, {"num_hidden_layers": 1})),
    )
    longest, sizes = (14, (1, 3)) if "qwen" in name else (TRAINED + 6, (3, 33))
    texts = [random_tokens(rng, length) for length in (longest, 2)]
    ours = load_engine(
        source_of(folder), EngineSettings(kv_cache_memory_bytes=2**24), fused(device)
    ).model
    expected = load_reference(folder)(torch.tensor([texts[0], texts[1] * (longest // 2)])).logits
    for found, truth in zip(run_in_random_chunks(ours, texts, rng, sizes), expected, strict=True):
        torch.testing.assert_close(found.cpu(), truth[: len(found)], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_mtp_heads_round_is_that_of_plain_torch(tmp_path, device):
    model = source_of(save_family(tmp_path, "qwen3.5", **SHALLOW["qwen3.5-moe"]))
    backends = TorchBackend(torch.device("cpu"), torch.float32), fused(device)
    requests = requests_at([0, 0], [9, 2], num_taps=1)
    plain, ours = (LocalDrafter("mtp", model, backend).draft(requests) for backend in backends)
    assert [draft.tokens for draft in ours] == [draft.tokens for draft in plain]


def requests_at(starts, counts, num_drafts=4, num_taps=2):
    torch.manual_seed(sum(starts))
    states = torch.randn(sum(counts), num_taps, TINY["hidden_size"]).bfloat16().split(counts)
    return [
        DraftRequest(
            Context(i, start, StateRows.of(own), list(range(7 + i, 7 + i + len(own)))),
            num_drafts,
            Sampling(i, top_p=0.9, follows_vllm=True),
        )
        for i, (start, own) in enumerate(zip(starts, states, strict=True))
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rounds_are_those_of_plain_torch(model, tmp_path, device, algorithm):
    source = str(save_random_drafter(tmp_path, model, algorithm))
    backends = TorchBackend(torch.device("cpu"), torch.float32), fused(device)
    plain, ours = (LocalDrafter(source, source_of(model), backend) for backend in backends)
    # More rows than a graph takes, a padded batch across a block's end, and a length rounded up.
    for turn in [([0, 0], [41, 29]), ([41, 29], [1, 4], 3), ([50], [2], 1)]:
        requests = requests_at(*turn)
        for expected, draft in zip(plain.draft(requests), ours.draft(requests), strict=True):
            assert draft.tokens == expected.tokens
            assert draft.confidences == pytest.approx(expected.confidences, abs=1e-3)


@pytest.mark.gpu
def test_the_engine_accepts_drafts_and_keeps_its_text(model, tmp_path):
    request = Request(prompt=random_tokens(random.Random(0), 50), max_tokens=80, ignore_eos=True)
    requests = [replace(request, sampling=Sampling(20.0, seed=seed)) for seed in range(3)]
    plain, engine = (load_engine(source_of(model), SETTINGS, fused("cuda:0")) for _ in range(2))
    drafter = LocalDrafter(
        str(save_random_drafter(tmp_path, model)), source_of(model), fused("cuda:0")
    )
    engine.driver.install(drafter, use_lookup=False, fixed_length=4)
    assert generate(engine, requests) == generate(plain, requests)
    assert engine.stats.accepted_by_source["model"] > 20


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_round_waits_for_the_gpu_once(model, tmp_path, algorithm):
    source = str(save_random_drafter(tmp_path, model, algorithm))
    drafter = LocalDrafter(source, source_of(model), fused("cuda:0", torch.bfloat16))

    request = requests_at([0], [1])[0]
    on_gpu = StateRows.of(request.context.states.copy().cuda())
    requests = [request._replace(context=request.context._replace(states=on_gpu))]
    with count_waits() as waits:
        assert len(drafter.draft(requests)[0].tokens) == 4
    assert len(waits) == 1


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once(model):
    engine = load_engine(source_of(model), SETTINGS, fused("cuda:0", torch.bfloat16))
    rules = LogitRules(repetition_penalty=1.2)
    for number in range(3):
        request = Request(prompt=[5] * 9, max_tokens=9, sampling=Sampling(number), rules=rules)
        engine.add(number, replace(request, ignore_eos=True))
    engine.step(list)
    with count_waits() as waits:
        engine.step(list)
    assert len(waits) == 1


@contextmanager
def count_waits():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            yield (waits := [])
        waits += [one for one in caught if "synchronizing" in str(one.message)]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_the_doctor_passes_with_its_rounds_by_ipc_and_nccl():
    assert run_checks(list_checks("cuda"), "cuda")


SENDER = """
import sys, torch
from paradraft.rpc.tensor_link import TensorLink
link = TensorLink.to_receiver("127.0.0.1", int(sys.argv[1]), torch.device("cuda:1"))
link.transfer(torch.arange(9.0, device="cuda:1")).result(60)
"""


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each end")
def test_nccl_moves_a_tensor_and_a_peers_death_is_an_error():
    link = TensorLink.from_sender("127.0.0.1", torch.device("cuda:0"))
    with subprocess.Popen([sys.executable, "-c", SENDER, str(link.port)]):
        link.transfer(received := torch.empty(9, device="cuda:0")).result(60)
    assert received.tolist() == list(range(9))
    with pytest.raises(ConnectionError):
        link.transfer(received).result(60)
