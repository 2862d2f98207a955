"""Every position of a verified block follows the verifier's distribution.

The vocabulary is small enough for Transformers to give every continuation's exact probability.
"""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.speculation.interface import Distribution, Draft
from paradraft.verifier.native.acceptance import accept
from support.drafters import ScriptedDrafter
from support.models import generate, load_reference, make_backend, make_engine, save_tiny_model

VOCAB, TEMPERATURE, NUM_SAMPLES = 5, 1.3, 3000
PROMPT = [1, 2, 3]
LENGTH = 6  # the prefill's token, a block of four, and the token after it
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("five_tokens"), "llama", vocab_size=VOCAB)


@pytest.fixture(scope="module")
def next_logits(model):
    """For each depth, the logits after every continuation of that length."""
    continuations = list(itertools.product(range(VOCAB), repeat=LENGTH - 1))
    logits = load_reference(model)(torch.tensor([[*PROMPT, *c] for c in continuations])).logits
    logits = logits[:, len(PROMPT) - 1 :]
    return [
        logits[:: VOCAB ** (LENGTH - 1 - depth), depth].reshape(*[VOCAB] * depth, VOCAB)
        for depth in range(LENGTH)
    ]


def sample_with_a_biased_drafter(model, next_logits, is_probabilistic=False, logit_bias=None):
    backend, bias = make_backend(threads=1), torch.linspace(-0.8, 0.8, VOCAB)

    def guess(seen, request):
        text, distributions = seen[len(PROMPT) - 1 :], []
        known, sampling = len(text), request.sampling
        for _ in range(request.num_tokens):
            logits = (next_logits[len(text)][tuple(text)] + bias)[None]
            draws = [replace(sampling, top_k=VOCAB - 1).draw_at(len(PROMPT) + len(text))]
            text += backend.sample(logits, draws).tolist()
            if request.wants_distributions:
                (row,) = backend.probabilities(logits, draws)
                distributions.append(
                    Distribution(row.nonzero()[:, 0].tolist(), row[row > 0].tolist())
                )
        return Draft(text[known:], [0.9] * request.num_tokens, "model", distributions)

    random.seed(0)
    engine = make_engine(model)
    engine.driver.install(
        ScriptedDrafter(guess), use_lookup=False, fixed_length=4, is_probabilistic=is_probabilistic
    )
    samplings = [Sampling(TEMPERATURE, seed=seed) for seed in range(NUM_SAMPLES)]
    requests = [
        Request(
            prompt=PROMPT,
            max_tokens=LENGTH,
            sampling=sampling,
            rules=LogitRules(logit_bias=logit_bias or {}),
            is_seeded=False,
            ignore_eos=True,
        )
        for sampling in samplings
    ]
    return torch.tensor(generate(engine, requests)), engine.stats


def p_value(texts, next_logits, position):
    """Tests the token at a block's `position`, counted from 1, jointly with the one before it."""
    joint = torch.ones((), dtype=torch.float64)
    for logits in next_logits[: position + 1]:
        joint = joint[..., None] * (logits.double() / TEMPERATURE).softmax(-1)
    expected = joint.reshape(-1, VOCAB**2).sum(0) * len(texts)
    observed = (texts[:, position - 1] * VOCAB + texts[:, position]).bincount(minlength=VOCAB**2)
    return chisquare(observed, expected).pvalue


@pytest.mark.parametrize("is_probabilistic", [False, True])
def test_every_position_follows_the_verifier(model, next_logits, is_probabilistic):
    texts, stats = sample_with_a_biased_drafter(model, next_logits, is_probabilistic)
    for position in (1, 2, 3, 4):
        accepted = stats.accepted_by_position[position - 1]
        assert NUM_SAMPLES / 10 < accepted < 0.9 * stats.verified_by_position[position - 1]
        assert p_value(texts, next_logits, position) > SIGNIFICANCE


def test_rejection_sampling_follows_the_rules_at_every_position(model, next_logits):
    texts, stats = sample_with_a_biased_drafter(model, next_logits, True, logit_bias={2: 0.8})
    biased = [logits + 0.8 * torch.eye(VOCAB)[2] for logits in next_logits]
    assert stats.accepted_by_position[3] > NUM_SAMPLES / 20
    for position in (1, 2, 3, 4):
        assert (
            p_value(texts, biased, position) > SIGNIFICANCE > p_value(texts, next_logits, position)
        )


@pytest.mark.parametrize("position", [2, 3, 4])
def test_the_test_fails_when_one_position_is_accepted_blindly(
    model, next_logits, monkeypatch, position
):
    def accept_blindly(chunk, logits, drawn, backend):
        trusted = chunk.draft.tokens[position - 1 : position]
        drawn = [*drawn[: position - 1], *trusted, *drawn[position - 1 + len(trusted) :]]
        return accept(chunk, logits, drawn, backend)

    monkeypatch.setattr("paradraft.verifier.native.engine.accept", accept_blindly)
    texts, _ = sample_with_a_biased_drafter(model, next_logits)
    assert p_value(texts, next_logits, position) < SIGNIFICANCE / 1000
