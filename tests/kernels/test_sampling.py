"""Single draws: their distribution, and the noise that the two workers share."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paradraft.core.sampling import GREEDY, Sampling
from support.models import ALL_KERNELS, INSTRUCTION_SETS, make_backend

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 10, "top_p": 0.7},
    {"temperature": 1.2, "min_p": 0.2, "top_k": 20, "top_p": 0.8},
]


def random_logits(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def expected_probabilities(logits, temperature, top_k=None, top_p=None, min_p=None):
    scores = logits[None].double() / temperature
    if min_p:  # first, as in vLLM
        scores = MinPLogitsWarper(min_p)(None, scores)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution(kernels, settings):
    logits, count = random_logits(37), 5000
    draws = [Sampling(seed=i % 50, **settings).draw_at(i // 50) for i in range(count)]
    tokens = make_backend(kernels).sample(logits.repeat(count, 1), draws)
    observed = tokens.bincount(minlength=len(logits))
    expected = expected_probabilities(logits, **settings) * count
    assert observed[expected == 0].sum() == 0
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_probabilities_are_those_of_transformers(kernels):
    logits = 2 * random_logits(len(SETTINGS) + 1, 101)
    draws = [*(Sampling(**settings).draw_at(0) for settings in SETTINGS), GREEDY]
    *sampled, greedy = make_backend(kernels).probabilities(logits, draws)
    for row, actual, settings in zip(logits, sampled, SETTINGS, strict=False):
        torch.testing.assert_close(actual, expected_probabilities(row, **settings).float())
    assert greedy[logits[-1].argmax()] == greedy.sum() == 1


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.zeros(50_000)
    logits[0] = torch.tensor(9.0 * 49_999).log()  # leaves a tenth to the others
    backend, rows = make_backend(), logits.repeat(200, 1)
    tokens = [
        token
        for seed in range(25)
        for token in backend.sample(rows, [Sampling(1.0, seed=seed).draw_at(i) for i in range(200)])
    ]
    assert torch.stack(tokens).count_nonzero().item() == pytest.approx(500, abs=70)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_kernels_draw_what_torch_draws(kernels, settings):
    logits = 2 * random_logits(200, 1001)
    draws = [Sampling(seed=2**64 - 1, **settings).draw_at(i) for i in range(200)]
    ours, reference = (make_backend(one).sample(logits, draws) for one in (kernels, "torch"))
    assert ours.tolist() == reference.tolist()


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_a_reduced_vocabulary_draws_with_the_same_noise(kernels):
    backend, logits = make_backend(kernels), random_logits(300, 90)
    token_ids = torch.arange(1, 90, 2, dtype=torch.int32)
    draws = [Sampling(temperature=1.0).draw_at(i) for i in range(300)]
    full = backend.sample(logits, draws).tolist()
    reduced = token_ids[backend.sample(logits[:, token_ids], draws, token_ids)].tolist()
    pairs = [(a, b) for a, b in zip(full, reduced, strict=True) if a % 2]
    assert len(pairs) > 100
    assert all(a == b for a, b in pairs)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_extreme_settings_give_the_likeliest_token(kernels):
    logits = random_logits(5, 100)
    logits[0, [70, 21, 37]] = 9.0  # a tie goes to the lowest id
    extremes = [Sampling(1e-30), Sampling(2.0, top_p=0.0), Sampling(2.0, top_k=1)]
    extremes.append(Sampling(2.0, min_p=1.0))
    draws = [GREEDY, *(sampling.draw_at(0) for sampling in extremes)]
    tokens = make_backend(kernels).sample(logits, draws).tolist()
    assert tokens == [21, *logits[1:].argmax(1).tolist()]
