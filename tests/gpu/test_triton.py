"""Each Triton kernel against plain torch, and as the compiler builds it for an A100 and an H100."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from paradraft.core.sampling import Sampling
from paradraft.kernels.backend import BLOCK_SIZE, PaddedSpans, Span
from paradraft.kernels.cuda import attention, layout, rowwise, sampling
from paradraft.kernels.cuda.experts import multiply_experts
from paradraft.kernels.reference import operations
from paradraft.kernels.reference.sampling import sample_rows
from paradraft.kernels.rope import rotation
from paradraft.models.rope import Rope
from paradraft.models.spec import Attention

EPSILON, NUM_BLOCKS, HEADS, KV_HEADS, HEAD_DIM = 1e-2, 24, 9, 3, 10
USUAL = Attention(num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, rope=None, scale=0.4)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param) as device:
        yield device


def make_caches():
    return torch.randn(2, NUM_BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM).unbind()


@pytest.mark.parametrize("has_change", [False, True])
def test_adding_and_norming(device, has_change):
    (hidden, change), gain = torch.randn(2, 3, 60), torch.randn(60)
    summed = hidden + change * has_change
    torch.testing.assert_close(
        rowwise.add_and_norm(hidden, change if has_change else None, gain, EPSILON),
        (summed, functional.rms_norm(summed, [60], gain, EPSILON)),
    )


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_the_activation(device, activation):
    both = 3 * torch.randn(3, 2 * (rowwise.ACTIVATION_LANES + 7))
    torch.testing.assert_close(
        rowwise.activate(both, activation), operations.activate(both, activation)
    )


@pytest.mark.parametrize("has_gains", [False, True])
@pytest.mark.parametrize("turned", [0, 4, HEAD_DIM])
@pytest.mark.parametrize("traits", [{}, {"has_values": False, "norms_values": True}, {"source": 0}])
def test_heads_are_normed_rotated_and_cached(device, has_gains, turned, traits):
    projected, caches = torch.randn(3, 2 * (HEADS + KV_HEADS) * HEAD_DIM), make_caches()
    slots, gains = torch.tensor([70, 3, 41]), torch.randn(2, HEAD_DIM) if has_gains else None
    rotate = rotation(Rope(1e4, turned, 4096), slots * 50, torch.float32) if turned else None

    def run(module):
        own, spec = [cache.clone() for cache in caches], replace(USUAL, **traits)
        return module.place_heads(projected, spec, own, slots, rotate, gains, EPSILON), *own

    torch.testing.assert_close(run(rowwise), run(operations))


@pytest.mark.parametrize("num_inputs", [40, 80])
def test_each_row_meets_its_own_experts(device, num_inputs):
    chosen = torch.stack([torch.zeros(40, dtype=torch.long), 2 + torch.randint(3, (40,))], dim=1)
    arguments = torch.randn(num_inputs, 70), torch.randn(6, 67, 70), chosen
    expected = operations.multiply_experts(*arguments)
    torch.testing.assert_close(multiply_experts(*arguments), expected, atol=1e-4, rtol=0)


def attend(spans, queries, caches, mask):
    tiles, blocks = map(
        torch.tensor, attention.describe_tiles(spans, attention.count_tile_rows(mask))
    )
    return attention.attend(tiles, blocks, queries, *caches, mask)


@pytest.mark.parametrize(
    "mask", [USUAL, *(replace(USUAL, window=n) for n in (70, 300)), replace(USUAL, causal=False)]
)
@pytest.mark.parametrize("num_parts", [1, 4, 16])
def test_attention_reads_only_its_keys_in_any_number_of_parts(device, monkeypatch, mask, num_parts):
    monkeypatch.setattr(attention, "PARTS_BY_ROWS", {14: num_parts})
    blocks = random.Random(0).sample(range(NUM_BLOCKS), NUM_BLOCKS)
    start = 18 * BLOCK_SIZE - 5  # so that one of four parts has two stretches
    spans = [Span(blocks[:20], start, start, 12), Span(blocks[20:], 0, 0, 2)]
    queries, caches = 2 * torch.randn(14, HEADS, HEAD_DIM), make_caches()
    expected = operations.attend(spans, queries, *caches, mask)

    num_behind = (start - mask.window + 1) // BLOCK_SIZE if mask.window else 0
    for cache in caches:
        cache[[*blocks[:num_behind], blocks[19], *blocks[21:]]] = torch.nan
        cache[blocks[18], 7:] = cache[blocks[20], 2:] = torch.nan
    torch.testing.assert_close(attend(spans, queries, caches, mask), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256, 512])
@pytest.mark.parametrize("num_rows", [8, 100, 300])
def test_attention_in_bf16_at_the_heads_of_real_models(head_dim, num_rows):
    torch.manual_seed(0)
    spec = replace(USUAL, num_heads=8, num_kv_heads=2, head_dim=head_dim, scale=head_dim**-0.5)
    spans = [Span(random.Random(0).sample(range(160), 160), 4500, 4500, num_rows)]
    with torch.device("cuda:0"):
        queries = 2 * torch.randn(num_rows, 8, head_dim).bfloat16()
        caches = torch.randn(2, 160, BLOCK_SIZE, 2, head_dim).bfloat16()
        expected = operations.attend(spans, queries.float(), *caches.float(), spec)
        found = attend(spans, queries, caches, spec)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("width", "num_ahead"), [(13, 0), (13, 2), (1, 3)])
def test_the_device_lays_out_padded_spans_as_the_host_lays_out_real_ones(device, width, num_ahead):
    blocks, tile_rows, spare = [[4, 9], [7]], 10, 999
    table = torch.tensor([[0, 35, 50, 11], [2, 2, 2, 2], [0, 0, 0, 0]])
    padded = PaddedSpans(table, torch.tensor([4, 9, 7]), width, num_ahead)
    found = layout.lay_out_on_device(padded, tile_rows, spare)
    spans, real = [], []
    for index, (_, end, position, num_new) in enumerate(table[:2].tolist()):
        count = min(width, num_new + num_ahead)
        spans.append(Span(blocks[index], *(n + num_ahead - count for n in (end, position)), count))
        real += range((index + 1) * width - count, (index + 1) * width)
    packed = torch.tensor(layout.pack_layout(spans, len(real), tile_rows, spare))
    expected = layout.unpack_layout(packed, len(real))
    assert found.positions[real].equal(expected.positions)
    assert found.slots.equal(torch.full([3 * width], spare).put(torch.tensor(real), expected.slots))
    ours, theirs = (
        [t for t in one.tiles.view(-1, 5).tolist() if t[1]] for one in (found, expected)
    )
    assert ours == [[real[first_row], *rest] for first_row, *rest in theirs]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about infinities
@pytest.mark.parametrize("is_reduced", [False, True])
def test_sampling_draws_the_tokens_of_plain_torch(device, monkeypatch, is_reduced):
    monkeypatch.setattr(sampling, "BISECTION_LANES", 256)
    monkeypatch.setattr(sampling, "RACE_LANES", 128)
    rng, width = random.Random(0), 300
    draws = [
        Sampling(
            rng.choice([0, 0.3, 1, 4, 4]),
            top_p=rng.choice([1, 0.9, 0.2, 0]),
            top_k=rng.choice([0, 0, 1, 5, 2**32 - 1]),
            seed=rng.getrandbits(64),
            min_p=rng.choice([0, 0, 0.4]),
            follows_vllm=rng.random() < 0.5,
        ).draw_at(row)
        for row in range(1, 41)
    ]
    logits = (2 * torch.randn(len(draws), width)).bfloat16()  # which has ties
    logits[:, 100:260:2] = -torch.inf
    token_ids = 3 * torch.arange(width, dtype=torch.int32) if is_reduced else None
    packed = torch.tensor(sampling.pack_draws(draws))
    expected = sample_rows(logits, draws, token_ids)
    assert sampling.sample(logits, packed, token_ids).equal(expected)
    assert (expected != logits.argmax(1)).sum() > 5
    broken = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]] * 2).expand(6, width)
    assert sampling.sample(broken, packed[: 6 * sampling.DRAW_FIELDS], token_ids).max() < width


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_spills(tmp_path, architecture):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert len({line.split()[0] for line in lines}) == 12
    for line in lines:
        name, *fields = line.split()
        usage = dict(field.split(":") for field in fields)
        assert usage["STACK"] == usage["LOCAL"] == "0", line
        assert int(usage["DYNAMIC"]) <= 99 * 1024, line  # the shared memory of an A10 or an L4
        assert (usage["TENSOR_CORES"] == "True") == (
            name in ("_attend_tile", "_multiply_expert")
        ), line
