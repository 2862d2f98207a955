"""A prompt's choices compile their grammar once, and cannot break one another's."""

import asyncio
from functools import partial
from unittest.mock import patch

import llguidance

from paradraft.core.generation import LogitRules, Request
from paradraft.text.tokenizer import Tokenizer
from paradraft.verifier.compiling import CompileThreads
from paradraft.verifier.grammar import GrammarCompiler
from support.models import VOCAB_SIZE, lark, source_of


def compile_all(model, grammar, groups):
    compiler, rules = GrammarCompiler(source_of(model), VOCAB_SIZE), LogitRules(grammar=grammar)
    requests = [Request(prompt=[1], max_tokens=1, rules=rules, choice_group=one) for one in groups]

    async def run():
        threads = CompileThreads(compiler)
        leaving, *tasks = (asyncio.create_task(threads.compile(one)) for one in requests)
        await asyncio.sleep(0)
        leaving.cancel()
        return await asyncio.gather(*tasks)

    with patch.object(compiler, "compile", wraps=compiler.compile) as spy:
        return asyncio.run(run()), spy.call_count


def test_choices_compile_once_and_then_go_their_own_ways(tiny_model):
    a, b = Tokenizer(source_of(tiny_model)).encode("ab")
    (first, second, *_), count = compile_all(tiny_model, lark('start: "a" "b"'), [*"xxxxy", ""])
    assert count == 3
    first.advance(a)
    assert [(~one.forbidden_tokens()).nonzero()[0].tolist() for one in (first, second)] == [
        [b],
        [a],
    ]


def test_choices_that_together_exhaust_a_lexer_each_get_their_own(tiny_model, monkeypatch):
    limits = partial(llguidance.LLParserLimits, max_lexer_states=120)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    encode, letters = Tokenizer(source_of(tiny_model)).encode, "abcdef"
    grammar = lark("start: " + " | ".join(f"/{letter}{{60}}[0-9]/" for letter in letters))
    choices, _ = compile_all(tiny_model, grammar, "x" * 7)
    for letter, choice in zip(letters, choices, strict=True):
        for token in encode(letter * 60 + "7"):
            assert not choice.forbidden_tokens()[token]
            choice.advance(token)
        assert choice.is_complete
    assert not all(choice._has_borrowed_lexers for choice in choices)
