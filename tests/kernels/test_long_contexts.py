"""Attention over several segments of keys, in each type of cache and on many threads."""

import random

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.kernels.backend import Span
from paradraft.models import open_model
from support.models import (
    INSTRUCTION_SETS,
    load_reference,
    make_backend,
    make_engine,
    prefill,
    random_tokens,
    save_changed,
    save_tiny_model,
)
from support.passes import run_in_random_chunks

TOLERANCES = {"auto": 1e-5, "float16": 2e-3, "int8_per_token_head": 4e-2}
TOKENS = random_tokens(random.Random(0), 800)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 301, "max_window_layers": 1}
    sizes = {"head_dim": 42, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    return save_tiny_model(tmp_path_factory.mktemp("long"), "qwen3", **sizes, **window)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_logits_are_near_transformers_and_the_same_bits_at_any_load(long_model, kernels, dtype):
    expected = load_reference(long_model)(torch.tensor([TOKENS])).logits[0]
    logits, _ = prefill(make_engine(long_model, kernels, 1, kv_cache_dtype=dtype).model, TOKENS)
    assert logits.dist(expected) < TOLERANCES[dtype] * expected.norm()
    assert dtype == "auto" or logits.dist(expected) > TOLERANCES[dtype] / 40 * expected.norm()
    for threads in (2, 7):
        model = make_engine(long_model, kernels, threads, kv_cache_dtype=dtype).model
        long, short = run_in_random_chunks(model, [TOKENS, TOKENS[:270]], random.Random(threads))
        assert long.equal(logits)
        assert short.equal(logits[:270])


def test_an_8_bit_cache_takes_a_byte_a_number_and_a_float_a_head(smollm):
    spec = open_model(str(smollm)).served_spec(None, cache_dtype="int8_per_token_head")
    assert make_backend().unit_bytes(spec).blocks == 32 * 30 * 3 * 2 * (64 + 4)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("part", "qkv")
def test_an_8_bit_cache_hides_no_nan_and_keeps_none_for_the_next_text(
    tmp_path, long_model, kernels, part
):
    def spoil(tensors):
        tensors[f"model.layers.1.self_attn.{part}_proj.weight"][3, 3] = torch.nan

    settings = {"kernels": kernels, "kv_cache_dtype": "int8_per_token_head"}
    spoilt = make_engine(save_changed(tmp_path, long_model, spoil), **settings).model
    assert prefill(spoilt, TOKENS[:5])[0].isnan().all()

    model = make_engine(long_model, **settings).model
    clean, _ = prefill(model, TOKENS[:5])
    model._decoder.forward(torch.full((32, 60), torch.nan), [Span([0], 0, 0, 32)])
    assert prefill(model, TOKENS[:5])[0].equal(clean)


def test_only_the_c_kernels_round_their_cache(long_model):
    with pytest.raises(UserError, match="--kv-cache-dtype float16 needs the C kernels"):
        make_engine(long_model, "torch", kv_cache_dtype="float16")
