"""Eight-bit weights: close enough for a drafter, and without any effect on the verifier's draws."""

import random

import pytest
import torch

from paradraft.core.sampling import Sampling
from paradraft.kernels.cpu.quantization import bound_errors, quantize_rows
from paradraft.models.layers import Projection
from support.models import INSTRUCTION_SETS, make_backend, make_engine, prefill

SETTINGS = [
    {},
    {"temperature": 0.01},
    {"temperature": 0.7},
    {"temperature": 5.0},
    {"temperature": 1.0, "min_p": 0.3},
    {"temperature": 1.0, "min_p": 1.0},
]

with_each_set = pytest.mark.parametrize("kernels", INSTRUCTION_SETS)


def mixed_draws(count, settings=SETTINGS):
    return [Sampling(seed=i, **settings[i % len(settings)]).draw_at(i) for i in range(count)]


def rough_product(backend, weight, rows):
    return backend.quantized().linear(Projection(weight))(rows)


@with_each_set
def test_a_quantised_product_is_close_at_any_shape_and_with_uneven_channels(kernels):
    backend, rng = make_backend(kernels).quantized(), random.Random(0)
    torch.manual_seed(0)
    for _ in range(30):
        num_rows, num_inputs, num_outputs = (rng.randint(1, 120) for _ in range(3))
        sizes = (3 * torch.randn(num_inputs)).exp()
        weight, bias = torch.randn(num_outputs, num_inputs) / sizes, torch.randn(num_outputs)
        rows = torch.randn(num_rows, num_inputs) * sizes
        with backend.working():
            actual = backend.linear(Projection(weight, bias))(rows)
        error = (actual - (rows @ weight.T + bias)).abs().max()
        assert error < 0.05 * num_inputs**0.5


@with_each_set
@pytest.mark.parametrize("num_inputs", [7, 576, 4096])
def test_no_input_takes_an_estimate_beyond_its_bound(kernels, num_inputs):
    torch.manual_seed(0)
    backend, weight = make_backend(kernels), torch.randn(16, num_inputs).bfloat16()
    weight[0] = weight.float().square().mean(0).sqrt()  # its sum comes nearest to overflowing
    quantized = quantize_rows(weight)
    integers, input_scales, output_scales = quantized
    worst_for_each = weight / input_scales - integers * output_scales[:, None]
    scaled = torch.cat([worst_for_each, torch.ones(1, num_inputs), torch.randn(20, num_inputs)])
    rows = scaled / input_scales
    errors = (
        rough_product(backend, weight, rows) - backend.head(Projection(weight)).logits(rows)
    ).abs()
    shares = errors / (scaled.norm(dim=1, keepdim=True) * bound_errors(weight, quantized))
    assert 0.1 < shares.max() <= 1


@with_each_set
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_head_draws_from_its_exact_logits_where_estimates_would_mislead(kernels, dtype):
    torch.manual_seed(0)
    backend, draws = make_backend(kernels), mixed_draws(240)
    near_twins = torch.randn(25, 61).repeat(13, 1) * (1 + 0.01 * torch.randn(325, 61))
    weight, rows = torch.cat([near_twins, near_twins[:40]]).to(dtype), torch.randn(240, 61)
    head = backend.head(Projection(weight))
    expected = backend.sample(head.logits(rows), draws)
    assert (backend.sample(rough_product(backend, weight, rows), draws) != expected).sum() > 30
    with backend.working():
        assert torch.equal(head.draw(rows, draws), expected)


@with_each_set
@pytest.mark.parametrize("settings", [SETTINGS, [{"temperature": 2.0, "top_p": 0.6, "top_k": 9}]])
def test_it_does_so_for_states_of_any_size_and_with_cut_offs(kernels, settings):
    torch.manual_seed(0)
    backend = make_backend(kernels)
    head, sizes = (
        backend.head(Projection(torch.randn(99, 20))),
        [0, 1e-30, 1e-9, 1, 1e30, torch.inf, torch.nan],
    )
    rows = torch.randn(42, 20) * torch.tensor(sizes).repeat(6)[:, None]
    draws = mixed_draws(len(rows), settings)
    assert torch.equal(head.draw(rows, draws), backend.sample(head.logits(rows), draws))


def test_smollm_draws_what_its_whole_logits_give(smollm):
    model = make_engine(smollm).model
    tokens, draws = list(range(3000, 3150)), mixed_draws(150)
    logits, final_states = prefill(model, tokens, [model.config.num_layers])
    expected = model.backend.sample(logits, draws).tolist()
    assert model.draw(final_states[:, 0].contiguous(), draws).tolist() == expected
