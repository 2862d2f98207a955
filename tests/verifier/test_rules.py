"""Penalties, biases, stops, grammars and prompt logprobs in the engine, inside accepted drafts."""

import random
import re
from dataclasses import replace

import pytest
import torch
from transformers import LogitsProcessorList

from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.text.tokenizer import Tokenizer
from support.drafters import ScriptedDrafter, foresight
from support.models import (
    add,
    generate,
    lark,
    load_reference,
    make_engine,
    random_tokens,
    source_of,
)

PROMPT = random_tokens(random.Random(0), 75)


def generate_with_foresight(model, request, text):
    engine = make_engine(model)
    engine.driver.install(
        ScriptedDrafter(foresight([PROMPT + text])), use_lookup=False, fixed_length=6
    )
    (tokens,) = generate(engine, [request])
    assert engine.stats.accepted_by_source["model"] > len(tokens) / 2
    return tokens


def openai_penalties(frequency, presence):
    """The formula in OpenAI's API reference."""

    def process(tokens, scores):
        counts = tokens[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        return scores - counts * frequency - (counts > 0) * presence

    return {"logits_processor": LogitsProcessorList([process])}


@pytest.mark.parametrize(
    ("rules", "reference"),
    [
        (LogitRules(repetition_penalty=1.4), {"repetition_penalty": 1.4}),
        (LogitRules(frequency_penalty=0.7), openai_penalties(0.7, 0)),
        (LogitRules(frequency_penalty=-0.1, presence_penalty=1.5), openai_penalties(-0.1, 1.5)),
        (
            LogitRules(logit_bias={7: 3.0, 9: 2.5}, repetition_penalty=1.2),
            {"sequence_bias": {(7,): 3.0, (9,): 2.5}, "repetition_penalty": 1.2},
        ),
        (
            LogitRules(logit_bias={0: 100.0}, min_tokens=17),
            {"sequence_bias": {(0,): 100.0}, "min_new_tokens": 17},
        ),
    ],
)
def test_rules_act_as_in_transformers(tiny_model, rules, reference):
    output = load_reference(tiny_model).generate(
        torch.tensor([PROMPT]), max_new_tokens=60, pad_token_id=0, **reference
    )
    expected, request = output[0, len(PROMPT) :].tolist(), Request(prompt=PROMPT, max_tokens=60)
    assert generate(make_engine(tiny_model), [request]) != [expected]
    assert generate_with_foresight(tiny_model, replace(request, rules=rules), expected) == expected


def test_a_stop_token_ends_an_accepted_draft_even_when_eos_is_ignored(tiny_model):
    request = Request(prompt=PROMPT, max_tokens=60, sampling=Sampling(2.0), ignore_eos=True)
    (text,) = generate(make_engine(tiny_model), [request])
    stopped = generate_with_foresight(tiny_model, replace(request, stop_tokens=[text[11]]), text)
    assert stopped == text[: text.index(text[11]) + 1]


def test_a_resumed_request_remembers_what_its_rules_have_seen(tiny_model):
    rules = LogitRules(frequency_penalty=2, grammar=lark('start: /[a-f]{20}/ "-" /[0-9]{9}/'))
    request = Request(prompt=PROMPT, max_tokens=60, rules=rules)
    (whole,) = generate(make_engine(tiny_model), [request])
    assert generate(make_engine(tiny_model), [replace(request, generated=whole[:9])]) == [whole[9:]]


def test_forced_tokens_are_free_drafts_and_forbidden_ones_are_not_verified(tiny_model):
    rules = LogitRules(grammar=lark('start: "The number is " /[0-9]{3}/ ", and that is all."'))
    request, engine = Request(prompt=PROMPT, max_tokens=60, rules=rules), make_engine(tiny_model)
    tokenizer = Tokenizer(source_of(tiny_model))
    drafter = ScriptedDrafter(lambda *_: tokenizer.encode("!!!!"))
    engine.driver.install(drafter, use_lookup=False, fixed_length=8)
    (tokens,) = generate(engine, [request])
    assert [tokens] == generate(make_engine(tiny_model), [request])
    assert re.fullmatch(r"The number is \d{3}, and that is all\.", tokenizer.codec.decode(tokens))
    assert engine.stats.accepted_by_source["grammar"] == sum(engine.stats.verified_by_position) > 25


def test_text_that_is_forced_for_ever_is_not_followed_to_its_end(tiny_model):
    rules = LogitRules(grammar=lark('start: /[ab]/ loop\nloop: "again and " loop'))
    engine = make_engine(tiny_model)
    engine.driver.install(ScriptedDrafter(lambda *_: []), use_lookup=False, fixed_length=8)
    (tokens,) = generate(engine, [Request(prompt=PROMPT, max_tokens=401, rules=rules)])
    assert Tokenizer(source_of(tiny_model)).codec.decode(tokens[1:]) == "again and " * 40
    assert 0 < engine.stats.accepted_by_source["grammar"] < 300


def test_a_grammar_that_breaks_down_ends_only_its_own_request(tiny_model):
    engine, outputs = make_engine(tiny_model), []
    broken = Request(
        prompt=PROMPT, max_tokens=9, generated=[5], rules=LogitRules(grammar=lark('start: "a"'))
    )
    add(engine, 0, broken)
    add(engine, 1, Request(prompt=PROMPT, max_tokens=9, ignore_eos=True))
    while engine.num_unfinished:
        engine.step(outputs.extend)
    assert "cannot be followed" in str(outputs[0].error)
    assert [output.sequence_id for output in outputs] == [0] + [1] * 9
    assert engine.pool.usage == 0


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_logprobs_are_those_of_transformers_despite_a_cached_prefix(tiny_model, max_tokens):
    engine, outputs = make_engine(tiny_model, max_num_batched_tokens=70), []
    generate(engine, [Request(prompt=PROMPT, max_tokens=1)], first_id=1)
    engine.add(0, Request(prompt=PROMPT, max_tokens=max_tokens, num_prompt_logprobs=2))
    while engine.num_unfinished:
        engine.step(outputs.extend)
    assert sum(len(output.tokens) for output in outputs) == max_tokens
    assert outputs[-1].finish_reason == "length"

    scored = [one for output in outputs for one in output.prompt_logprobs]
    expected = load_reference(tiny_model)(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    for (chosen, top, rank), token, row in zip(scored, PROMPT[1:], expected, strict=True):
        order = row.argsort(descending=True).tolist()
        assert chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert [other for other, _ in top] == order[:2]
        assert abs(rank - 1 - order.index(token)) <= (rank > 10)  # far down, they nearly tie


def test_an_end_token_that_is_also_text_cannot_end_a_grammar_half_way(tiny_model):
    engine = make_engine(tiny_model)
    engine.eos_tokens = frozenset([0, full_stop := 14])
    request = Request(prompt=[1], max_tokens=20, rules=LogitRules(grammar=lark('start: "a.b"')))
    assert generate(engine, [request]) == [[65, full_stop, 66, 0]]
    assert generate(engine, [replace(request, stop_tokens=[full_stop])]) == [[65, full_stop]]
