"""Where each draft comes from, and how far it is trusted."""

import math
import random
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch

from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.speculation.control.budget import ByToken
from paradraft.speculation.control.calibrator import Calibrator
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import Load, StepCosts
from paradraft.speculation.control.policy import FixedLength, Plan, Step, Tally
from paradraft.speculation.interface import Brief, Distribution, Draft, DraftInput, DraftSource
from paradraft.speculation.sources import LOCAL_SOURCES
from paradraft.speculation.sources.model import ModelDrafts
from paradraft.speculation.speculator import Speculator
from paradraft.speculation.states import StateRows
from paradraft.verifier.native.acceptance import draw_by_rejection
from support.drafters import ScriptedDrafter, foresight
from support.models import generate, make_backend, make_engine, prefill, random_tokens

NEARLY_FREE_ROWS = {1: 1.0, 32: 1.5}


def read_states(start, end):
    return StateRows.of(torch.zeros(end - start, 2, 1))


def propose(policy, draft, tokens, room=100, sampling=None, use_lookup=True):
    """The first draft for one sequence, whose drafter offers `draft`."""
    rounds = ModelDrafts(ScriptedDrafter(lambda *_: draft), 100, is_probabilistic=True)
    speculator = Speculator(policy, rounds, use_lookup=use_lookup)
    speculator.begin_step()

    target = DraftInput(0, tokens, sampling or Sampling(), False, room, read_states)
    return speculator.propose([target], Load(1, 1, len(tokens)))[0]


def adaptive(by_rows=NEARLY_FREE_ROWS):
    return LengthController(StepCosts(by_rows))


def test_the_likelier_source_wins_and_a_long_match_runs_past_the_block():
    weak, strong = [*range(50), 3], [*range(50), *range(30)]
    by_model = Draft([7, 7, 7, 7], [0.7] * 4)
    assert propose(adaptive(), by_model, weak)[::2] == ([7, 7, 7, 7], "model")
    assert propose(adaptive(), by_model, strong)[::2] == ([*range(30, 50), *range(11)], "lookup")


def test_a_long_match_spares_the_round():
    def is_asked(tokens):
        drafter = ScriptedDrafter(lambda *_: [7])
        speculator = Speculator(
            adaptive(), ModelDrafts(drafter, 100, is_probabilistic=False), use_lookup=True
        )
        speculator.begin_step()
        target = DraftInput(0, tokens, Sampling(), True, 9, read_states)
        speculator.propose([target], Load(1, 1, len(tokens)))
        return bool(drafter.contexts)

    assert is_asked([*range(50), *range(4)])
    assert not is_asked([*range(50), *range(5)])


@pytest.mark.parametrize(("num_users", "goes_on"), [(1, True), (16, False)])
def test_a_run_of_misses_stops_lookup_only_when_the_cores_are_full(num_users, goes_on):
    controller = adaptive({1: 1.0, 64: 5.0})
    load = Load(num_users, num_users, 0)

    def looks_up_after(num_misses):
        for _ in range(num_misses):
            controller.plan(load, 0)
            controller.observe_step(Step(load, Tally(), Tally(3 * num_users, 0), None))
        return controller.plan(load, 0).lookup_length > 0

    assert looks_up_after(20) == goes_on
    assert not looks_up_after(200)


def test_a_dip_in_the_load_neither_shares_nor_cancels_what_lookup_lost_under_it():
    controller = adaptive({1: 1.0, 64: 20.0})

    def miss_at(num_users):
        load = Load(num_users, num_users, 0)
        looks_up = controller.plan(load, 0).lookup_length > 0
        controller.observe_step(Step(load, Tally(), Tally(num_users * looks_up, 0), None))
        return looks_up

    assert not all(miss_at(8) for _ in range(9))
    assert [miss_at(1), miss_at(7)] == [True, False]
    assert [miss_at(8) for _ in range(3)] == [False, False, True]  # after four steps in all


def test_a_fixed_length_holds_however_unlikely_the_draft():
    weak = [*range(50), 3]
    assert len(propose(adaptive(), [], weak).tokens) < 7
    assert len(propose(FixedLength(7), [], weak).tokens) == 7
    assert len(propose(FixedLength(7), [], weak, room=2).tokens) == 2


@pytest.mark.parametrize("truth_of", [lambda claim: claim**3, lambda _: 0.02, math.sqrt])
def test_chances_come_to_match_what_is_accepted(truth_of):
    rng, chances, errors = random.Random(0), Calibrator(), []
    for _ in range(3000):
        claims = [rng.random(), rng.random()]
        guess = chances.calibrate(Draft([1, 1], claims), (), is_greedy=True, min_survival=0)
        truths = [truth_of(claims[0]), 0.5]
        guess.judge([int(rng.random() < truth) for truth in truths])
        errors.append(abs(guess.draft.confidences[0] - truths[0]))
    assert sum(errors[-1000:]) / 1000 < 0.05


def test_a_token_that_both_sources_draft_comes_to_count_as_likelier():
    chances = Calibrator()

    def chance(rival, truth):
        guess = chances.calibrate(Draft([1], [0.5]), [rival], is_greedy=True, min_survival=0)
        guess.judge([truth])
        return guess.draft.confidences[0]

    *_, (agreed, disputed) = [(chance(1, truth=1), chance(2, truth=2)) for _ in range(20)]
    assert disputed < 0.1 < 0.9 < agreed


def test_a_paused_drafter_gets_hardly_any_states_and_catches_up_later(tiny_model, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)  # the first figures then stand
    monkeypatch.setattr(StepCosts, "learn", lambda *_: None)
    prompts = [random_tokens(random.Random(seed), 20) for seed in range(8)]
    requests = [Request(prompt=prompt, max_tokens=60, ignore_eos=True) for prompt in prompts]
    requests[-1] = replace(requests[-1], max_tokens=200)
    plain = generate(make_engine(tiny_model), requests)
    drafter = ScriptedDrafter(foresight([p + text for p, text in zip(prompts, plain, strict=True)]))
    engine = make_engine(tiny_model)
    policy = adaptive({1: 1.0, 5: 1.0, 50: 12.0})
    engine.driver.speculator = Speculator(
        policy, ModelDrafts(drafter, 261, is_probabilistic=False), use_lookup=False
    )
    policy._probes.end_step(-25)  # no probe is due beyond the first ones

    assert generate(engine, requests) == plain
    assert sum(len(drafter.contexts[index]) for index in range(7)) <= 15
    assert [t for c in drafter.contexts[7] for t in c.next_tokens][:190] == (prompts[7] + plain[7])[
        1:191
    ]
    assert engine.stats.accepted_by_source["model"] > 100


@pytest.mark.parametrize(
    "distributions",
    [
        [],
        [Distribution([1], [1.0])] * 2,
        [Distribution([2, 3], [0.5, 0.5])],
        [Distribution([1, 2], [0.0, 1.0])],
        [Distribution([1, 2], [1.5, -0.5])],
        [Distribution([1, 2], [0.5, 0.4])],
        [Distribution([1, 2], [0.5, math.nan])],
        [Distribution([1, 2], [0.5, math.inf])],
        [Distribution([1, 1], [0.5, 0.5])],
        [Distribution([1, 100], [0.5, 0.5])],
        [Distribution([1, 2], [1.0])],
        [Distribution([], [])],
    ],
    ids=str,
)
def test_malformed_probabilities_are_no_draft(distributions):
    def tokens(distributions):
        draft = Draft([1], [0.9], "model", distributions)
        return propose(FixedLength(4), draft, [5, 6], sampling=Sampling(1.0)).tokens

    assert tokens([Distribution([2, 1], [0.25, 0.75])]) == [1]
    assert not tokens(distributions)


@pytest.mark.parametrize(("looks_ahead", "expected"), [(False, 0.7), (True, 0.85)])
def test_cutting_a_sampled_draft_does_not_look_ahead(monkeypatch, looks_ahead, expected):
    """The case in Appendix A of the DSpark paper. The second run shows that it would be caught."""
    if looks_ahead:
        always = partial(ByToken.best_budget, may_look_ahead=True)
        monkeypatch.setattr(ByToken, "best_budget", lambda *args, **_: always(*args))
    random.seed(0)
    backend, logits = make_backend(threads=1), torch.tensor([0.7, 0.3]).log()
    even, emitted = Distribution([0, 1], [0.5, 0.5]), []
    for seed in range(3000):
        first = random.randrange(2)
        offered = Draft([first, 0], [0.8, 0.9 if first == 0 else 0], "model", [even, even])
        policy, sampling = adaptive({1: 1, 2: 1 / 0.5, 3: 1 / 0.45}), Sampling(1.0, seed=seed)
        draft = propose(policy, offered, [5, 6], sampling=sampling)
        if draft.tokens:
            emitted.append(draw_by_rejection(first, even, logits, sampling.draw_at(0), backend))
        else:
            emitted += backend.sample(logits[None], [sampling.draw_at(0)]).tolist()
    assert emitted.count(0) / len(emitted) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("row_cost", [1.6 + n / 50 for n in range(20)])
def test_where_a_sampled_draft_ends_does_not_decide_whether_it_is_verified(row_cost):
    def is_verified(second_chance):
        chances, sure = [0.8, second_chance, 1, 1], Distribution([7], [1.0])
        draft, policy = Draft([7] * 4, chances, "model", [sure] * 4), adaptive({1: 1, 2: row_cost})
        return bool(propose(policy, draft, [5, 6], sampling=Sampling(1.0)).tokens)

    assert is_verified(0) == is_verified(0.9)


def test_a_prediction_is_drafted_from_while_lookup_is_in_debt():
    policy, load = adaptive(), Load(1, 1, 3)
    while policy.plan(load, 0).lookup_length:
        policy.observe_step(Step(load, Tally(), Tally(31, 0), None))
    brief = Brief(num_prompt_tokens=2, prediction=range(10, 50))
    target = DraftInput(0, [1, 2, 10, 11, 12], Sampling(), True, 99, None, brief=brief)
    [draft] = Speculator(policy, None, use_lookup=True).propose([target], load)
    assert (draft.source, draft.tokens[0]) == ("prediction", 13)


def test_a_sampled_drafts_later_chances_do_not_decide_against_lookup():
    def source(second_chance):
        draft = Draft([7, 7], [0.6, second_chance], "model", [Distribution([7], [1.0])] * 2)
        return propose(adaptive(), draft, [*range(9), 2, 3], sampling=Sampling(1.0)).source

    assert source(0) == source(1) == "model"


def test_a_new_source_needs_only_a_line_in_the_table(tiny_model, monkeypatch):
    request = Request(prompt=[1, 2, 3], max_tokens=40, ignore_eos=True)
    [plain] = generate(make_engine(tiny_model), [request])
    text, released = [*request.prompt, *plain], []

    class Oracle(DraftSource):
        name = "oracle"

        def propose(self, sequences, length):
            futures = [text[len(one.tokens) :][: min(length, one.room)] for one in sequences]
            return [Draft(future, [0.99] * len(future), self.name) for future in futures]

        def release(self, sequence_id):
            released.append(sequence_id)

    for module in ("speculation.speculator", "verifier.stats"):
        monkeypatch.setattr(f"paradraft.{module}.LOCAL_SOURCES", [*LOCAL_SOURCES, Oracle])
    engine = make_engine(tiny_model)
    engine.driver.install(None, use_lookup=True, fixed_length=4)
    assert generate(engine, [request]) == [plain]
    assert engine.stats.accepted_by_source["oracle"] > 25
    assert released == [0]


@pytest.mark.parametrize(
    ("truth", "low", "high"), [(0.9, 0.02, 0.05), (0.5, 0.1, 0.15), (0.2, 0.14, 0.15)]
)
def test_a_modest_drafter_is_told_to_give_up_later(truth, low, high):
    rng, calibrator, draft = random.Random(0), Calibrator(), Draft([1, 1, 1], [0.5] * 3)
    for _ in range(1000):
        guess = calibrator.calibrate(draft, (), is_greedy=True, min_survival=0)
        guess.judge([int(rng.random() < truth) for _ in range(3)])
    assert low <= calibrator.as_claimed("model", 0.15) <= high


@pytest.mark.parametrize("why", ["request", "load"])
def test_speculation_that_is_off_taps_no_step_and_leaves_no_stale_states(tiny_model, why):
    drafter, policy = ScriptedDrafter(lambda *_: []), FixedLength(4)
    engine, tokens = make_engine(tiny_model, num_blocks=5), random_tokens(random.Random(0), 9)
    engine.driver.speculator = Speculator(policy, ModelDrafts(drafter, 261), use_lookup=True)
    request = Request(prompt=tokens, max_tokens=150, ignore_eos=True)
    generate(engine, [replace(request, prompt=tokens[::-1])])  # which fills every block with states

    policy.wants_states = why != "load"
    with patch.object(engine.model, "forward", wraps=engine.model.forward) as forward:
        engine.add(1, replace(request, speculation=why != "request"))
        for _ in range(60):
            engine.step(lambda _: None)
    assert [bool(call.args[2]) for call in forward.call_args_list] == [True] + [False] * 59

    policy.wants_states, (sequence,) = True, engine.scheduler.running
    drafter.contexts.clear()
    while engine.num_unfinished:
        engine.step(lambda _: None)
    if why == "load":
        first, *_ = drafter.contexts[1]
        _, taps = prefill(engine.model, sequence.tokens, tap_layers=(1, 3))
        assert first.start > 60
        assert len(first.states) >= 32
        assert first.states.equal(taps[first.start : first.anchor].bfloat16())
    assert bool(drafter.contexts) == (why == "load")


@pytest.mark.parametrize("prediction", [(), (7, 8, 9)])
def test_a_skipped_step_is_not_planned_but_a_prediction_is_always_followed(tiny_model, prediction):
    policy = Mock(wraps=FixedLength(0), try_skip_step=lambda _: True)
    engine = make_engine(tiny_model)
    engine.driver.speculator = Speculator(policy, None, use_lookup=True)
    request = Request(prompt=[1, 2, 3], max_tokens=32, ignore_eos=True, prediction=prediction)
    generate(engine, [request])
    assert policy.plan.call_count > 20 if prediction else policy.plan.call_count == 1


@pytest.mark.parametrize(("max_tokens", "is_read"), [(3, False), (200, True)])
def test_beside_others_a_prompt_is_handed_over_only_if_its_answer_can_repay_that(
    max_tokens, is_read
):
    drafter = ScriptedDrafter(lambda *_: [])
    rounds = ModelDrafts(drafter, 100)
    rounds._row_seconds = 1e-4

    target = DraftInput(
        0, [1] * 200, Sampling(), True, 2, read_states, brief=Brief(199, max_tokens)
    )
    rounds.run([target], drafter.spec, Plan(0, 2, reading_per_token=1e-3), is_alone=False)
    assert bool(drafter.contexts) == is_read


def test_beside_others_a_long_backlog_goes_a_turns_worth_at_a_time():
    drafter = ScriptedDrafter(lambda *_: [])
    rounds = ModelDrafts(drafter, 100)
    rounds._row_seconds = 1e-4
    target = DraftInput(0, [1] * 900, Sampling(), True, 2, read_states)
    rounds.run([target], drafter.spec, Plan(0, 2, turn_seconds=0.03), is_alone=False)
    assert [len(context.states) for context in drafter.contexts[0]] == [300]


def test_the_first_probes_hand_over_one_sequence_and_not_each_in_turn():
    drafter = ScriptedDrafter(lambda *_: [7])
    speculator = Speculator(adaptive(), ModelDrafts(drafter, 100), use_lookup=False)

    for length in range(200, 210):
        speculator.begin_step()
        targets = [DraftInput(n, [1] * length, Sampling(), True, 9, read_states) for n in range(16)]
        speculator.propose(targets, Load(16, 16, length))
    (contexts,) = drafter.contexts.values()
    assert len(contexts) >= 10


def test_probes_stay_with_their_sequence_even_while_lookup_is_sure_of_it():
    drafter = ScriptedDrafter(lambda *_: [7])
    speculator = Speculator(adaptive(), ModelDrafts(drafter, 100), use_lookup=True)
    texts = [list(range(40)) for _ in range(8)]

    def count_calls():
        speculator.begin_step()
        targets = [DraftInput(n, texts[n], Sampling(), True, 9, read_states) for n in range(8)]
        speculator.propose(targets, Load(8, 8, 40))
        return {number: len(calls) for number, calls in drafter.contexts.items() if calls}

    (probed,) = before = count_calls()
    texts[probed] += range(10)
    assert count_calls() == {probed: before[probed] + 1}
