"""A model that a drafter can learn in seconds, traffic for it, and made-up records."""

import time

import torch

from paradraft.learning.ledger import Evidence, Score
from paradraft.learning.records import Record, encode_record
from paradraft.learning.store import Entry
from support.models import load_reference, save_tiny_model
from support.processes import TEXT, wait_until

FLAGS = ("--threads", 1, "--num-speculative-tokens", 4, "--draft-timeout-ms", 5000)
FLAGS += ("--max-model-len", 128)  # which leaves room for only some of the general prompts
UNSEEN = range(1000, 1008)
PATIENCE = 120
SOME_EVIDENCE = Evidence(
    algorithm="dspark",
    requests=70,
    tokens=5000,
    held_out_requests=10,
    before=Score(2.0, 0.6),
    after=Score(2.5, 0.7),
)


def save_learnable_model(folder, **sizes):
    model = load_reference(save_tiny_model(folder, "llama", initializer_range=0.02, **sizes))
    model.model.norm.weight *= 40  # or its choices would be nearly even, and teach little
    model.bfloat16().save_pretrained(folder)
    return folder


def send_traffic(server, numbers, **fields):
    """The texts. 100 of them are enough for a candidate."""
    body = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, **fields}
    replies = [server.post(TEXT, prompt=f"Count to {n**3}", **body) for n in numbers]
    return [reply["choices"][0]["text"] for reply in replies]


def learning_of(server):
    return server.http.get("/learning").json()["learning"]


def accepted_on_unseen(server):
    before = server.accepted()
    send_traffic(server, UNSEEN, learn=False)
    return server.accepted() - before


def wait_for(server, **wanted):
    wait_until(lambda: wanted.items() <= learning_of(server).items(), PATIENCE)


def made_up_record(
    key=1, num_generated=20, kind="traffic", age_hours=0, layers=(1, 3, 4), width=60
):
    """An entry and its content."""
    tokens = torch.arange(5 + num_generated)
    states = torch.ones(len(tokens) - 1, len(layers), width, dtype=torch.bfloat16)
    content, moment = encode_record(Record(5, tokens, states)), time.time_ns()
    moment -= int(age_hours * 3600e9)
    return Entry(moment, key, num_generated, len(content), layers, kind), content


def assert_states_are_the_models(record, layers, model_folder, tolerance=0.01):
    """Against Transformers, whose last state is normed."""
    reference = load_reference(model_folder).model
    reference.norm = torch.nn.Identity()
    states = reference(record.tokens[None, :-1], output_hidden_states=True).hidden_states
    expected = torch.stack([states[layer][0] for layer in layers], dim=1)
    assert ((record.states - expected).norm(dim=2) / expected.norm(dim=2)).max() < tolerance
