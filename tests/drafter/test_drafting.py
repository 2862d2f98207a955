"""Drafters at work: their context, their drafts in an engine, and the warning about bad ones."""

import json
import random
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from scipy.stats import kstest

from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.context_cache import ContextCache
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.sampler import MAX_SUPPORT
from paradraft.kernels.backend import slots_of
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.speculation.interface import Context, Draft, DraftRequest
from paradraft.speculation.states import StateRows
from paradraft.training.data.batches import Example, pack
from support.drafters import (
    ALGORITHMS,
    ScriptedDrafter,
    expected_confidences,
    random_network,
    save_network,
    save_random_drafter,
    training_outputs,
)
from support.models import (
    INSTRUCTION_SETS,
    TINY,
    generate,
    lark,
    make_backend,
    make_engine,
    random_tokens,
    source_of,
)

TOKENS = random_tokens(random.Random(0), 151)
STATES = torch.randn(150, 3, TINY["hidden_size"], generator=torch.manual_seed(0)).bfloat16()


def exact_drafter(folder, model):
    return LocalDrafter(str(folder), source_of(model), make_backend(), is_exact=True)


def context(sequence_id, start, end):
    return Context(
        sequence_id, start, StateRows.of(STATES[start:end, :2]), TOKENS[start + 1 : end + 1]
    )


@torch.no_grad()
def check_against_training(network, draft, positions, sampling):
    """The training network shares no arithmetic with the served one."""
    anchor = positions[-1] + 1
    tokens = torch.tensor([0, *(TOKENS[position + 1] for position in positions), *draft.tokens])
    positions = [*positions, *range(anchor, anchor + 4)]
    example = Example(tokens, STATES[positions], [len(positions) - 4])
    batch = pack([example], network.config, torch.device("cpu"))
    batch = batch._replace(positions=torch.tensor(positions)[batch.positions])
    draws = [sampling.draw_at(anchor + 1 + slot) for slot in range(4)]
    outputs, token_ids = training_outputs(network, batch), network.frozen.token_ids
    logits = network.logits(*outputs)
    assert (
        draft.tokens == token_ids[make_backend("torch").sample(logits, draws, token_ids)].tolist()
    )
    has_head = network.config.enable_confidence_head
    chances = expected_confidences(
        logits, network.confidence_logits(*outputs) if has_head else None
    )
    assert draft.confidences == pytest.approx(chances.tolist(), abs=1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rounds_far_beyond_the_window_draw_what_training_computes(tmp_path, tiny_model, algorithm):
    network = random_network(tiny_model, algorithm, window=12)
    drafter = exact_drafter(save_network(tmp_path, network), tiny_model)
    rng, ends, samplings = random.Random(0), [5, 70], [Sampling(), Sampling(0.8, 0.9, 20, seed=5)]
    drafter.extend(
        [context(i, max(0, end - drafter.spec.max_context), end) for i, end in enumerate(ends)]
    )
    for _ in range(15):
        starts, ends = ends, [end + rng.randint(1, 5) for end in ends]
        requests = [DraftRequest(context(i, starts[i], ends[i]), 4, samplings[i]) for i in (0, 1)]
        for draft, end, sampling in zip(drafter.draft(requests), ends, samplings, strict=True):
            check_against_training(network, draft, range(end), sampling)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_drafts_from_a_context_that_starts_late_and_has_a_gap(tmp_path, tiny_model, algorithm):
    network = random_network(tiny_model, algorithm)
    drafter = exact_drafter(save_network(tmp_path, network), tiny_model)
    drafter.extend([context(0, 50, 60)])
    (draft,) = drafter.draft([DraftRequest(context(0, 80, 83), 4, Sampling())])
    check_against_training(network, draft, [*range(50, 60), *range(80, 83)], Sampling())


@pytest.mark.parametrize(
    ("algorithm", "num_passes"), [("eagle3", 6), ("peagle", 1), ("dflash", 1), ("dspark", 1)]
)
def test_a_batch_takes_one_pass_unless_it_is_eagle3s(tmp_path, tiny_model, algorithm, num_passes):
    save_random_drafter(tmp_path, tiny_model, algorithm)
    drafter = exact_drafter(tmp_path, tiny_model)
    decoder = drafter.network._decoder
    with patch.object(decoder, "forward", wraps=decoder.forward) as forward:
        drafts = drafter.draft(
            [DraftRequest(context(n, 0, 3 + n), n, Sampling()) for n in (6, 0, 2)]
        )
    assert [len(draft.tokens) for draft in drafts] == [6, 0, 2]
    assert forward.call_count == num_passes


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_drafters_position_limit_does_not_shorten_the_context(tmp_path, tiny_model, algorithm):
    save_random_drafter(tmp_path, tiny_model, algorithm)
    config = json.loads((tmp_path / "config.json").read_text())
    layers = config["transformer_layer_config"]
    layers |= {
        "max_position_embeddings": 16,
        "layer_types": ["full_attention"] * layers["num_hidden_layers"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    request = Request(prompt=TOKENS * 3, max_tokens=512 - 3 * 151, ignore_eos=True)
    engine = make_engine(tiny_model)
    drafter = LocalDrafter(str(tmp_path), source_of(tiny_model), engine.model.backend)
    engine.driver.install(drafter, use_lookup=False, fixed_length=3)
    assert generate(engine, [request]) == generate(make_engine(tiny_model), [request])
    assert engine.stats.drafts > 40


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_it_drafts_alike_in_the_precisions_that_are_served(
    tmp_path, tiny_model, algorithm, precision
):
    save_random_drafter(tmp_path, tiny_model, algorithm)
    requests = [DraftRequest(context(n, 0, 9 + n), 4, Sampling()) for n in range(20)]
    as_on_gpus = TorchBackend(torch.device("cpu"), torch.bfloat16)
    backend = make_backend() if precision == "int8" else as_on_gpus
    exact = exact_drafter(tmp_path, tiny_model).draft(requests)
    rounded = LocalDrafter(str(tmp_path), source_of(tiny_model), backend).draft(requests)
    assert rounded != exact
    assert sum(a.tokens == b.tokens for a, b in zip(exact, rounded, strict=True)) >= 12


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_sampled_draft_follows_the_distributions_that_come_with_it(
    tmp_path, tiny_model, algorithm
):
    save_random_drafter(tmp_path, tiny_model, algorithm)
    drafter = LocalDrafter(str(tmp_path), source_of(tiny_model), make_backend())
    requests = [DraftRequest(context(0, 0, 3), 2, Sampling(2.0, seed=n), True) for n in range(600)]
    rng, quantiles = random.Random(0), []
    for request in requests:
        (draft,) = drafter.draft([request])
        for token, (support, shares) in zip(draft.tokens, draft.distributions, strict=True):
            assert len(support) == MAX_SUPPORT
            own = shares[support.index(token)]
            quantiles.append(sum(share for share in shares if share > own) + rng.random() * own)
    assert kstest(quantiles, "uniform").pvalue > 1e-3


def confidence_logits(folder, model, temperature=0):
    drafter = exact_drafter(folder, model)
    (draft,) = drafter.draft([DraftRequest(context(0, 0, 9), 3, Sampling(temperature))])
    return torch.tensor(draft.confidences, dtype=torch.float64).logit()


def calibrated(drafter, folder, **calibration):
    shutil.copytree(drafter, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"paradraft_confidence_calibration": calibration})
    )
    return folder


def test_a_released_calibration_is_of_the_confidence_head_alone(tmp_path, tiny_drafter, tiny_model):
    fits = {"greedy": [[1, 0]], "sampled": [[1, 0]]}
    head = confidence_logits(calibrated(tiny_drafter, tmp_path / "a", **fits), tiny_model)
    peak = confidence_logits(
        calibrated(tiny_drafter, tmp_path / "b", **fits, head_share=0), tiny_model
    )
    mixed = confidence_logits(tiny_drafter, tiny_model)
    assert (head - peak).abs().max() > 0.5
    torch.testing.assert_close(0.25 * head + 0.75 * peak, mixed, atol=0.01, rtol=0)


def test_calibration_follows_the_requests_temperature(tmp_path, tiny_drafter, tiny_model):
    fits = {"greedy": [[0.5, 1], [0.25, 0]], "sampled": [[1, -1], [0.75, 2]]}
    folder = calibrated(tiny_drafter, tmp_path / "a", **fits, head_share=0.25)
    for temperature, slopes, offsets in [
        (0, [0.5, 0.25, 0.25], [1, 0, 0]),
        (0.5, [0.75, 0.5, 0.5], [0, 1, 1]),
        (2, [1, 0.75, 0.75], [-1, 2, 2]),
    ]:
        raw, found = (confidence_logits(f, tiny_model, temperature) for f in (tiny_drafter, folder))
        expected = raw * torch.tensor(slopes) + torch.tensor(offsets)
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("share_right", "rules", "num_warnings"),
    [
        (0.02, LogitRules(), 1),
        (0.3, LogitRules(), 0),
        (0.02, LogitRules(grammar=lark("start: /(?s:.{400})/")), 0),
        (0.02, LogitRules(logit_bias={0: -100}), 0),
    ],
)
def test_a_drafter_that_is_hardly_ever_right_gets_one_warning(
    tiny_model, caplog, share_right, rules, num_warnings
):
    request, rng = (
        Request(prompt=TOKENS[:9], max_tokens=350, ignore_eos=not rules.grammar, rules=rules),
        random.Random(0),
    )
    text = [*request.prompt, *generate(make_engine(tiny_model), [request])[0]]

    def guess(tokens, _):  # so unsure that lookup is often verified in its place
        truth = text[len(tokens) + 1]
        return Draft([truth if rng.random() < share_right else truth ^ 1], [0.01])

    engine = make_engine(tiny_model)
    engine.driver.install(ScriptedDrafter(guess), use_lookup=True, fixed_length=1)
    generate(engine, [request])
    assert caplog.text.count("hardly ever accepted") == num_warnings


def test_the_warning_also_comes_when_the_controller_has_paused_it(tiny_model, caplog):
    engine = make_engine(tiny_model)
    engine.driver.install(ScriptedDrafter(lambda *_: [0]), use_lookup=False, fixed_length=1)
    engine.driver.speculator.policy.pause_reason = "low_acceptance"
    generate(engine, [Request(prompt=TOKENS[:9], max_tokens=20, ignore_eos=True)])
    assert "of the last 15 rounds" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_the_context_cache_keeps_the_newest_rows_and_loses_no_block(seed):
    rng, cache, stored, ends = random.Random(seed), ContextCache(8, max_context=50), {}, [0] * 6
    for _ in range(500):
        owner, num_rows = rng.randrange(6), rng.choice([1, 3, 45])
        start = ends[owner] = ends[owner] + rng.choice([0] * 20 + [7, 100])
        span = cache.append(owner, start, num_rows, scratch=4, busy={owner})
        slots = slots_of(span.blocks, 0, span.start + num_rows + 4)[:-4]
        stored |= {slot: (owner, start + row) for row, slot in enumerate(slots[span.start :])}
        ends[owner] += num_rows
        rows = [stored[slot] for slot in slots]
        assert rows == sorted(rows)
        assert {row[0] for row in rows} == {owner}
        assert len(rows) < 50 + 32
    cache.clear()
    assert cache.num_free == 8


def test_a_full_context_cache_never_takes_from_the_same_round():
    cache = ContextCache(2, max_context=64)
    assert cache.append(0, 0, 40, scratch=4, busy={0, 1})
    assert cache.append(1, 0, 10, scratch=4, busy={0, 1}) is None


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("variant", [False, True])
def test_a_chain_in_one_call_is_the_chain_of_its_passes(tmp_path, tiny_model, kernels, variant):
    network = random_network(tiny_model, "eagle3", window=12)
    network.config = replace(network.config, norm_before_residual=variant, norm_output=not variant)
    fused, stepwise = (
        LocalDrafter(
            str(save_network(tmp_path, network)), source_of(tiny_model), make_backend(kernels)
        )
        for _ in range(2)
    )
    assert fused.network._fused
    stepwise.network._fused = None
    rng, ends = random.Random(0), [0, 20, 40]
    samplings = [Sampling(), Sampling(0.8, 0.9, 20, seed=5), Sampling(1.5, seed=6)]
    for _ in range(12):
        starts, ends = ends, [end + rng.randint(1, 7) for end in ends]
        requests = [
            DraftRequest(context(i, starts[i], ends[i]), rng.randint(1, 9), samplings[i])
            for i in rng.sample(range(3), 3)
        ]
        drafts = (drafter.draft(requests) for drafter in (fused, stepwise))
        for request, actual, expected in zip(requests, *drafts, strict=True):
            assert actual.tokens == expected.tokens
            assert all(0 < chance <= 1 for chance in actual.confidences)
            if request.sampling.is_greedy:
                assert actual.confidences == pytest.approx(expected.confidences, abs=1e-4)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_a_chain_stops_once_every_draft_is_a_long_shot(tmp_path, tiny_model, kernels):
    folder = save_network(tmp_path, random_network(tiny_model, "eagle3"))
    drafter = LocalDrafter(str(folder), source_of(tiny_model), make_backend(kernels))
    requests = [DraftRequest(context(i, 0, 10 + i), 8, Sampling()) for i in range(3)]
    whole = drafter.draft(requests)

    def draft_until(*limits):
        drafter.begin_epoch()
        pairs = zip(requests, limits, strict=True)
        return drafter.draft([one._replace(give_up_below=limit) for one, limit in pairs])

    for length in (1, 4):
        limit = 1.001 * max(draft.survival[length - 1] for draft in whole)
        assert draft_until(limit, limit, limit) == [draft.cut(length) for draft in whole]
    assert draft_until(2, 2, 2) == [draft.cut(1) for draft in whole]
    assert draft_until(1, 0, 1) == whole
