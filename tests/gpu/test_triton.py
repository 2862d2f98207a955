"""Each Triton kernel against plain torch, and as the compiler builds it for an A100 and an H100."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from paradraft.kernels.backend import BLOCK_SIZE, Span, blocks_for
from paradraft.kernels.cuda import attention, rowwise
from paradraft.kernels.reference.decoder import _attend
from paradraft.kernels.rope import rotation
from paradraft.models.rope import Rope
from paradraft.models.spec import LayerSpec

EPSILON, NUM_BLOCKS, HEADS, KV_HEADS, HEAD_DIM = 1e-2, 24, 9, 3, 10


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


def test_the_activation(device):
    both = 5 * torch.randn(3, 2 * (rowwise.ACTIVATION_LANES + 7))
    gate, up = both.chunk(2, dim=1)
    torch.testing.assert_close(rowwise.activate(both), functional.silu(gate) * up)


@pytest.mark.parametrize("has_gains", [False, True])
@pytest.mark.parametrize("has_rope", [False, True])
def test_heads_are_normed_rotated_and_cached(device, has_gains, has_rope):
    heads, caches = torch.randn(3, HEADS + 2 * KV_HEADS, HEAD_DIM), make_caches()
    slots, gains = torch.tensor([70, 3, 41]), torch.randn(2, HEAD_DIM) if has_gains else None
    rotate = rotation(Rope(1e4, HEAD_DIM, 4096), slots * 50, torch.float32) if has_rope else None

    def prepare(own, index):
        own = functional.rms_norm(own, [HEAD_DIM], gains[index], EPSILON) if has_gains else own
        return rotate(own) if rotate else own

    queries, keys, values = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    expected = [
        cache.flatten(0, 1).index_copy(0, slots, rows).view_as(cache)
        for cache, rows in zip(caches, (prepare(keys, 1), values), strict=True)
    ]
    found = rowwise.place_heads(heads.flatten(1), caches, slots, rotate, gains, EPSILON)
    torch.testing.assert_close([found, *caches], [prepare(queries, 0), *expected])


def attend(spans, queries, caches, mask):
    tiles, blocks = map(torch.tensor, attention.describe_tiles(spans, HEADS // KV_HEADS))
    return attention.attend(tiles, blocks, queries, *caches, mask)


@pytest.mark.parametrize(
    "mask", [LayerSpec(), LayerSpec(window=70), LayerSpec(causal=False)], ids=str
)
def test_attention_is_the_same_whether_or_not_its_keys_are_split(device, monkeypatch, mask):
    blocks = random.Random(0).sample(range(NUM_BLOCKS), NUM_BLOCKS)
    start = (attention.NUM_PARTS + 2) * BLOCK_SIZE - 5  # so that some parts have two blocks
    spans = [Span(blocks[:20], start, start, 12), Span(blocks[20:], 0, 0, 2)]
    queries, caches = 2 * torch.randn(14, HEADS, HEAD_DIM), make_caches()
    tables = [torch.tensor(s.blocks[: blocks_for(s.start + s.num_rows)]) for s in spans]

    split = attend(spans, queries, caches, mask)
    torch.testing.assert_close(split, _attend(spans, tables, queries, *caches, mask))
    monkeypatch.setattr(attention, "MAX_SPLIT_ROWS", 0)
    assert torch.equal(attend(spans, queries, caches, mask), split)
    if mask.causal:  # a tile's first row, since the interpreter's products round by the lane
        alone = Span(blocks, start, start, 1)
        assert torch.equal(attend([alone], queries[:1], caches, mask), split[:1])


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_spills(tmp_path, architecture):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert len({line.split()[0] for line in lines}) == 5
    for line in lines:
        name, *fields = line.split()
        usage = dict(field.split(":") for field in fields)
        assert usage["STACK"] == usage["LOCAL"] == "0", line
        assert int(usage["DYNAMIC"]) <= 163 * 1024, line  # of an A100's shared memory
        assert (usage["TENSOR_CORES"] == "True") == (name == "_attend_tile"), line
