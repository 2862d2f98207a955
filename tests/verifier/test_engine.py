"""The engine as a whole, on a tiny model."""

import math
import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.speculation.control.costs import Load
from paradraft.speculation.interface import Draft
from paradraft.speculation.sources import context_sync
from support.drafters import ScriptedDrafter, foresight
from support.models import (
    ALL_KERNELS,
    VOCAB_SIZE,
    generate,
    load_reference,
    make_engine,
    prefill,
    random_tokens,
    save_tiny_model,
)

PROMPT = random_tokens(random.Random(0), 96)
REQUEST = Request(prompt=PROMPT, max_tokens=40, ignore_eos=True)


def speculating(model, drafter, block_size=4, **settings):
    engine = make_engine(model, **settings)
    engine.driver.install(drafter, use_lookup=False, fixed_length=block_size)
    return engine


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_greedy_text_is_that_of_transformers(tiny_model, kernels):
    expected = load_reference(tiny_model).generate(torch.tensor([PROMPT]), max_new_tokens=40)[0]
    engine = make_engine(tiny_model, kernels, max_num_batched_tokens=25)
    engine.driver.install(
        ScriptedDrafter(foresight([expected.tolist()])), use_lookup=False, fixed_length=4
    )
    assert generate(engine, [replace(REQUEST, ignore_eos=False)]) == [expected[96:].tolist()]
    assert engine.stats.accepted_by_source["model"] > 0


@pytest.mark.parametrize(
    "draft",
    [
        Draft([VOCAB_SIZE], [1.0]),
        Draft([-1], [1.0]),
        Draft([1] * 500, [1.0] * 500),
        Draft([1, 2], [1.0]),
        Draft([1], [math.nan]),
    ],
)
def test_a_malformed_draft_is_no_draft(tiny_model, draft):
    engine = speculating(tiny_model, ScriptedDrafter(lambda *_: draft))
    assert generate(engine, [REQUEST]) == generate(make_engine(tiny_model), [REQUEST])
    assert engine.stats.drafts == 0


def test_the_end_of_sequence_stops_an_accepted_draft(tiny_model):
    request = replace(REQUEST, max_tokens=400, sampling=Sampling(2.0, seed=3))
    (endless,) = generate(make_engine(tiny_model), [request])
    for block_size in (3, 4):  # at least once the end falls inside a block
        drafter = ScriptedDrafter(foresight([PROMPT + endless]))
        engine = speculating(tiny_model, drafter, block_size)
        stopped = generate(engine, [replace(request, ignore_eos=False)])
        assert stopped == [endless[: endless.index(0) + 1]]


def test_an_end_of_turn_that_only_the_tokenizer_names_stops_too(tmp_path):
    engine = make_engine(save_tiny_model(tmp_path, "llama", eos_token_id=None))
    (text,) = generate(engine, [Request(prompt=[1], max_tokens=500, sampling=Sampling(9.0))])
    assert text.index(0) == len(text) - 1


def test_a_full_prefix_hit_recomputes_at_most_32_tokens(tiny_model):
    engine = make_engine(tiny_model)
    cold = generate(engine, [REQUEST])
    assert generate(engine, [replace(REQUEST, cache_salt="other")], first_id=1) == cold
    assert engine.stats.prefix_cache_hits == 0
    assert generate(engine, [REQUEST], first_id=2) == cold
    assert engine.stats.prefix_cache_hits == len(PROMPT) - 32


def test_the_drafter_gets_each_committed_state_once_even_after_a_prefix_hit(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(context_sync, "MAX_EXTEND_BYTES", 8000)  # a third of the prompt's states
    text = PROMPT + generate(make_engine(tiny_model), [REQUEST])[0]
    _, taps = prefill(make_engine(tiny_model).model, text, tap_layers=(1, 3))
    drafter = ScriptedDrafter(foresight([text, text], random.Random(0)))
    engine = speculating(tiny_model, drafter)
    for sequence_id in (0, 1):
        generate(engine, [REQUEST], sequence_id)
        contexts = drafter.contexts[sequence_id]
        states = torch.cat([context.states for context in contexts])
        assert len(states) > len(text) - 8
        assert torch.equal(states, taps[: len(states)].bfloat16())
        assert [t for c in contexts for t in c.next_tokens] == text[1 : len(states) + 1]
        assert max(context.states.nbytes for context in contexts) <= 8000
    assert engine.stats.prefix_cache_hits > 0


def test_a_drafter_that_arrives_late_gets_the_states_that_were_tapped(tiny_model):
    drafter = ScriptedDrafter(lambda *_: [])
    spec, drafter.spec = drafter.spec, None
    engine = speculating(tiny_model, drafter)
    generate(engine, [REQUEST])
    drafter.spec = spec
    generate(engine, [REQUEST], first_id=1)
    assert drafter.contexts[1][0].start == 64  # the cached blocks were filled without taps


def test_only_the_drafters_window_of_a_long_prompt_is_sent(tiny_model):
    drafter = ScriptedDrafter(lambda *_: [], max_context=30)
    generate(speculating(tiny_model, drafter), [REQUEST])
    assert drafter.contexts[0][0].start == len(PROMPT) - 30


def test_a_request_without_speculation_sends_the_drafter_nothing(tiny_model):
    drafter = ScriptedDrafter(lambda *_: [1])
    generate(speculating(tiny_model, drafter), [replace(REQUEST, speculation=False)])
    assert not drafter.contexts
    assert not drafter.released


def test_cancelling_frees_everything_and_spares_the_others(tiny_model):
    drafter = ScriptedDrafter(lambda *_: [1])
    engine = speculating(tiny_model, drafter, max_num_seqs=1)
    engine.add(0, REQUEST)
    engine.add(1, REQUEST)
    engine.step(lambda _: None)
    engine.remove(0)  # running
    engine.remove(1)  # waiting
    assert (engine.pool.usage, drafter.released) == (0, [0])
    assert generate(engine, [REQUEST], 2) == generate(make_engine(tiny_model), [REQUEST])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [VOCAB_SIZE]}, "vocabulary"),
        ({"max_tokens": 105}, "maximum context length of 200"),
        ({"generated": [1] * 40}, "no token to generate"),
    ],
)
def test_a_bad_request_is_refused(tiny_model, changes, named):
    with pytest.raises(UserError, match=named):
        make_engine(tiny_model, max_model_len=200).validate(replace(REQUEST, **changes))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", ["ministral", "gemma4-e", "qwen3.5"])
def test_choices_read_their_prompt_once_and_each_has_the_text_that_it_has_alone(
    family, name, kernels
):
    def answer(group):
        request = replace(REQUEST, prompt=PROMPT[:77], choice_group=group, max_tokens=12)
        first, *others = (replace(request, sampling=Sampling(1, choice=n)) for n in range(4))
        drafter = ScriptedDrafter(lambda *_: [1])
        engine = speculating(family(name), drafter, kernels=kernels)
        texts = generate(engine, [first]) + generate(engine, others, first_id=1)
        return texts, engine.stats.prefix_cache_hits, drafter.contexts[3][0].states

    (texts, num_hits, states), (alone, usual_hits, usual_states) = answer("secret"), answer("")
    assert (texts, num_hits, usual_hits) == (alone, 3 * 76, 3 * 64)
    torch.testing.assert_close(states, usual_states, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(("max_sequences", "expected"), [(1, 1), (3, 3), (8, 5)])
def test_drafts_are_priced_at_the_load_that_the_waiting_prompts_will_make(
    tiny_model, max_sequences, expected
):
    engine = make_engine(tiny_model, max_num_seqs=max_sequences, max_num_batched_tokens=32)
    engine.driver.install(None, use_lookup=True, fixed_length=2)
    engine.add(0, replace(REQUEST, prompt=PROMPT[:4]))
    for number in range(1, 5):
        engine.add(number, replace(REQUEST, prompt=PROMPT[number:]))
    policy = engine.driver.speculator.policy
    with patch.object(policy, "plan", wraps=policy.plan) as plan:
        engine.step(lambda _: None)
    assert plan.call_args.args[0] == Load(expected, 1, 5, has_prompts=expected > 1)
