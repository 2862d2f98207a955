"""On a GPU each wait leaves the device idle, so a step has one, whatever its requests ask."""

import random
from dataclasses import replace
from functools import partial

import llguidance
import pytest
import torch

from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.text.tokenizer import Tokenizer
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.native.logits_processor import LogitsProcessor
from paradraft.verifier.native.scoring import score
from support.counting import Calls
from support.drafters import ScriptedDrafter, foresight
from support.models import VOCAB_SIZE, add, generate, lark, make_engine, random_tokens, source_of

PROMPT = random_tokens(random.Random(0), 9)
RULES = [
    LogitRules(),
    LogitRules(repetition_penalty=1.4, logit_bias={7: 3.0, 9: 2.5}),
    LogitRules(frequency_penalty=0.7, presence_penalty=-0.3),
    LogitRules(logit_bias={0: 100.0}, min_tokens=17),
    LogitRules(frequency_penalty=2, grammar=lark('start: /[a-f]{12}/ " and " /[0-9]{9}/')),
]
SAMPLINGS = [Sampling(), Sampling(1.5, seed=3, top_k=20, top_p=0.9)]
REQUESTS = [
    Request(prompt=PROMPT, max_tokens=30, rules=rules, sampling=sampling)
    for rules in RULES
    for sampling in SAMPLINGS
]


def make_engine_like_a_gpus(model, kernels):
    engine = make_engine(model, kernels)
    engine.model.backend.runs_ahead = True
    return engine


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_step_waits_once_and_gives_the_text_of_a_wait_for_each_token(tiny_model, kernels):
    texts = generate(make_engine(tiny_model, kernels), REQUESTS)
    assert len({*map(tuple, texts)}) > len(RULES)
    engine, outputs = make_engine_like_a_gpus(tiny_model, kernels), []
    drafter = ScriptedDrafter(foresight([PROMPT + text for text in texts], random.Random(0)))
    engine.driver.install(drafter, use_lookup=False, fixed_length=5)
    for sequence_id, request in enumerate(REQUESTS):
        add(engine, sequence_id, request)
    while engine.num_unfinished:
        with Calls() as calls:
            engine.step(outputs.extend)
        assert calls.num_waits == 1
    for sequence_id, text in enumerate(texts):
        assert [t for one in outputs if one.sequence_id == sequence_id for t in one.tokens] == text
    stats = engine.stats
    assert 100 < sum(stats.accepted_by_position) < sum(stats.verified_by_position)


def test_a_grammar_that_cannot_be_foreseen_ends_only_its_own_request(tiny_model):
    engine, outputs = make_engine_like_a_gpus(tiny_model, "auto"), []
    broken = replace(REQUESTS[0], generated=[5], rules=LogitRules(grammar=lark('start: "a"')))
    for sequence_id, request in enumerate([broken, REQUESTS[-1]]):
        add(engine, sequence_id, request)
    engine.step(outputs.extend)
    assert "cannot be followed" in str(outputs[0].error)
    assert outputs[1].tokens == generate(make_engine(tiny_model), REQUESTS[-1:])[0][:1]


def test_a_rejected_draft_that_exhausts_the_lexer_does_not_end_its_request(tiny_model, monkeypatch):
    limits = partial(llguidance.LLParserLimits, max_lexer_states=120)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    cheap, costly, digit = Tokenizer(source_of(tiny_model)).encode("ab7")
    grammar = lark('start: "7" ("a" /[0-9]{5}/ | "b" /[0-9]{900}/)')
    request = Request(prompt=PROMPT, max_tokens=30, rules=LogitRules(grammar=grammar))
    compiled = GrammarCompiler(source_of(tiny_model), VOCAB_SIZE).compile(grammar)
    processor = LogitsProcessor(request, [], compiled)
    processor.advance(digit)
    assert 2 < len(processor.foresee([costly, *[digit] * 500])) < 500
    for token in [cheap, *[digit] * 5]:
        (steering,) = processor.foresee([token])
        assert not steering.forbidden[token]
        processor.advance(token)
    assert compiled.is_complete


def test_logprobs_take_one_wait_for_all_rows_and_no_bit_depends_on_the_others():
    logits = 9 * torch.randn(9, 49_157, generator=torch.Generator().manual_seed(0))
    with Calls() as calls:
        together = score(logits, range(9), 5)
    assert calls.num_waits == 1
    assert together == [score(logits[row:], [row], 5)[0] for row in range(9)]
