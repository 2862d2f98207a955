"""The gateway's steps without a server, on tokens that a test chooses."""

import json

from paradraft.core.generation import Output
from paradraft.text.completion import Completion
from paradraft.text.planning import Limits, plan_job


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
