"""What exactness rests on: a row's result depends on nothing but that row."""

import random
import time
from dataclasses import replace

import pytest
import torch

from paradraft.kernels.backend import Capacity, Span, StateUse
from paradraft.models.layers import Projection, assemble_layer
from paradraft.models.shapes import layer_shapes
from paradraft.models.spec import Attention, LayerSpec
from support.models import (
    INSTRUCTION_SETS,
    make_backend,
    make_engine,
    prefill,
    random_tokens,
    save_tiny_model,
    source_of,
)
from support.passes import run_in_random_chunks


def test_the_kernels_were_built():
    assert "portable" in INSTRUCTION_SETS


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 2}
    return save_tiny_model(tmp_path_factory.mktemp("windowed"), "qwen3", head_dim=40, **window)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("threads", "quantization"), [(1, None), (2, None), (2, "q8_0"), (5, None)]
)
def test_logits_are_the_same_bits_whatever_the_batch_chunk_or_threads(
    windowed_model, kernels, threads, quantization
):
    rng = random.Random(threads)
    alone = make_engine(windowed_model, kernels, threads=1, quantization=quantization).model
    together = make_engine(windowed_model, kernels, threads, quantization=quantization).model
    for _ in range(4):
        texts = [random_tokens(rng, rng.randint(1, 200)) for _ in range(4)]
        for text, logits in zip(texts, run_in_random_chunks(together, texts, rng), strict=True):
            assert torch.equal(logits, prefill(alone, text)[0])


@pytest.mark.parametrize("kernels", [*INSTRUCTION_SETS, "torch"])
@pytest.mark.parametrize(
    "name", ["ministral3", "phi4-mini", "gemma4-e", "gemma4-moe", "qwen3.5-moe"]
)
def test_nor_does_any_familys_row_depend_on_its_company_or_on_rejected_drafts(
    family, name, kernels
):
    rng, tolerance = random.Random(name), 1e-3 * (kernels == "torch")
    alone, together = (make_engine(family(name), kernels, threads).model for threads in (1, 3))
    texts = [random_tokens(rng, length) for length in (3, 70, 160)]
    for text, logits in zip(texts, run_in_random_chunks(together, texts, rng), strict=True):
        torch.testing.assert_close(logits, prefill(alone, text)[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_a_16_bit_cache_hardly_changes_the_logits(windowed_model, kernels):
    """No matrix of this model has a width that can be quantised."""
    tokens = random_tokens(random.Random(0), 150)
    whole, rounded = (make_engine(windowed_model, kernels, quantization=q) for q in (None, "q8_0"))
    expected, actual = (prefill(engine.model, tokens)[0] for engine in (whole, rounded))
    assert 0 < actual.dist(expected) < 2e-3 * expected.norm()


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_a_16_bit_cache_holds_the_nearest_fp16(tiny_model, kernels):
    """A lone token attends to its own value, which this layer only passes on."""
    layer = LayerSpec(Attention(num_heads=1, num_kv_heads=1, head_dim=60, rope=None, scale=1), 1)
    spec = replace(source_of(tiny_model).served_spec("q8_0"), num_layers=1, layers=(layer,))
    tensors = {name: torch.zeros(shape) for name, shape in layer_shapes(spec, layer).items()}
    tensors |= {f"self_attn.{part}_proj.weight": torch.eye(60) for part in "vo"}
    weights = assemble_layer(spec, layer, tensors.get)
    decoder = make_backend(kernels).decoder(spec, [weights], Capacity(200))

    torch.manual_seed(0)
    values = torch.randn(200, 60) * 2.0 ** torch.randint(-28, 18, (200, 60))
    values[0] = 2048 + torch.arange(60)  # with ties
    values[1, 0] = float("nan")
    spans = [Span([block], 0, 0, 1) for block in range(200)]
    held, _ = decoder.forward(torch.zeros(200, 60), spans, first_input=values)
    expected = values.clamp(-65504, 65504).half().float()
    expected[1] = float("nan")
    torch.testing.assert_close(held, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_unread_rows_skip_the_last_layer_unless_it_is_tapped(tiny_model, kernels):
    model, tokens = make_engine(tiny_model, kernels).model, random_tokens(random.Random(0), 52)
    spans = [Span([0], 0, 0, 21, 20), Span([1], 0, 0, 2), Span([2], 0, 0, 29, 29)]
    whole, taps = model.forward(tokens, [span._replace(num_unread=0) for span in spans], [3])
    assert model.forward(tokens, spans, [4])[1][:, 0].equal(whole)
    expected = torch.cat([taps[:20, 0], whole[20:23], taps[23:, 0]])
    assert model.forward(tokens, spans)[0].equal(expected)


def test_smollm_verifies_a_block_to_the_same_bits_as_single_tokens(smollm):
    model, tokens = make_engine(smollm).model, list(range(2000, 2060))
    (chunked,) = run_in_random_chunks(model, [tokens], random.Random(1))
    assert torch.equal(chunked, prefill(model, tokens)[0])


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear_matches_torch_at_any_shape(kernels, dtype):
    backend, rng = make_backend(kernels), random.Random(0)
    torch.manual_seed(0)
    for _ in range(40):
        num_rows, num_inputs, num_outputs = (rng.randint(1, 120) for _ in range(3))
        weight, bias = torch.randn(num_outputs, num_inputs).to(dtype), torch.randn(num_outputs)
        rows = torch.randn(num_rows, num_inputs)
        with backend.working():
            actual = backend.linear(Projection(weight, bias))(rows)
        torch.testing.assert_close(actual, rows @ weight.float().T + bias, atol=1e-4, rtol=0)


def test_idle_threads_sleep():
    backend = make_backend(threads=4)
    with backend.working():
        backend.linear(Projection(torch.ones(256, 256)))(torch.ones(8, 256))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1


@pytest.mark.parametrize("span", [Span([0], 30, 30, 3), Span([64], 0, 0, 3), Span([0], 0, 0, 4)])
def test_a_span_that_would_write_out_of_bounds_never_reaches_c(tiny_model, span):
    with pytest.raises(ValueError, match=r"does not fit|outside the cache|expected"):
        make_engine(tiny_model, num_blocks=64).model.forward([1, 2, 3], [span])


@pytest.mark.parametrize(
    "state", [StateUse(), StateUse(99), StateUse(0, 99), StateUse(0, 0, 41), StateUse(0, 0, 1, 5)]
)
def test_nor_does_a_state_that_is_out_of_bounds(family, state):
    with pytest.raises(ValueError, match="does not fit its rows"):
        make_engine(family("qwen3.5")).model.forward([1, 2, 3], [Span([0], 5, 5, 3, state=state)])


def test_rows_are_rounded_and_widened_as_torch_does_it():
    backend, places = make_backend(), [5, 0, 3]
    rows = torch.randn(3, 2, 77) * 2.0 ** torch.randint(-140, 127, (3, 2, 77))
    rows[0, 0, :4] = torch.tensor([257, 259, torch.inf, torch.nan])  # with ties
    table = torch.zeros(6, 2, 77, dtype=torch.bfloat16)
    backend.put_rows(table, places, rows)
    found = backend.take_in(table)[places]
    expected = rows.bfloat16().float().flatten(1)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    assert [*backend.read_back(found, None)[0]] == expected.isfinite().all(1).tolist()
    with pytest.raises(IndexError):
        backend.put_rows(table, [0, 1, 6], rows)
