"""The gateway's steps without a server, on tokens that a test chooses."""

import json

import numpy as np

from paradraft.core.generation import Output
from paradraft.gateway.dialects.openai.bodies import ChatBody
from paradraft.gateway.dialects.openai.replies import OpenAiReply
from paradraft.text.completion import Completion
from paradraft.text.planning import Limits, plan_job
from paradraft.verifier.grammar import GrammarCompiler
from support.models import source_of
from support.processes import ask


def plan(model, body_type, **fields):
    limits = Limits(model.tokenizer.codec.get_vocab_size(), 8192)
    return plan_job(body_type.parse(json.dumps(fields).encode()).as_job(), model, limits)


def complete(model, job, tokens, step_sizes, finish_reason="stop"):
    completion, pieces = Completion(job, 0, model.tokenizer), []
    while not (pieces and pieces[-1].finish_reason):
        size = step_sizes()
        step, tokens = tokens[:size], tokens[size:]
        pieces.append(completion.push(Output(0, step, None if tokens else finish_reason)))
    return pieces


def read_reply(model, job, tokens, rng):
    pieces = complete(model, job, tokens, lambda: rng.randint(1, 5))
    return OpenAiReply(job.job.prompt, model, job, "an id").whole(pieces)["choices"][0]


def compile_grammar(model, folder, job):
    rules = job.prompts[0].request.rules
    compiler = GrammarCompiler(source_of(folder), model.tokenizer.codec.get_vocab_size())
    return compiler.compile(rules.grammar, rules.grammar_prefix)


def answer_at_random(model, folder, rng, tastes=("</think>", "<tool_call>", "a"), **fields):
    """Any text that the grammar allows, with a taste for tags so that free text ends."""
    job = plan(model, ChatBody, **{"messages": ask("Hi")} | fields)
    grammar, tokens = compile_grammar(model, folder, job), []
    tastes = [[0], *map(model.tokenizer.encode, tastes)]
    while not tokens or tokens[-1]:
        taste = rng.choice(tastes)
        if rng.random() < 0.3 or grammar.count_allowed(taste) < len(taste):
            taste = [int(rng.choice(np.flatnonzero(~grammar.forbidden_tokens())))]
        for token in taste:
            grammar.advance(token)
        tokens += taste
    return read_reply(model, job, tokens, rng)
