"""Predicted output: following it across edits, drafting from it, and counting it."""

import random

import pytest

from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import StepCosts
from paradraft.speculation.speculator import Speculator
from paradraft.text.prediction import PredictionCount
from support.models import generate, make_engine
from support.processes import CHAT, TEXT

# Its lines begin and end alike, as those of code do.
FILE = [token for line in range(60) for token in (1, 2, 100 + line, 3, 4, 200 + line % 7, 5, 6)]
EDITS = {
    "none": FILE,
    "a preface": [7, 8, 6, 9, *FILE],
    "a replaced token": [*FILE[:98], 999, *FILE[99:]],
    "an inserted line": [*FILE[:96], 1, 2, 999, 3, 4, 998, 5, 6, *FILE[96:]],
    "deleted lines": FILE[:96] + FILE[336:],
    "swapped halves": FILE[240:] + FILE[:240],
    "only its end": FILE[400:],
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_finds_its_place_again(edit):
    count, answer = PredictionCount(FILE, 1), EDITS[edit]
    count.count(0, answer)
    assert min(len(answer), len(FILE)) - 10 <= count.num_accepted <= len(answer)
    assert count.num_accepted + count.num_rejected == len(FILE)


def test_a_token_is_accepted_once_in_each_choice_and_other_text_hardly_at_all():
    count = PredictionCount(FILE, 3)
    count.count(0, FILE * 3)
    count.count(1, FILE)
    count.count(2, random.Random(0).choices(range(300), k=500))
    assert 2 * len(FILE) <= count.num_accepted < 2 * len(FILE) + 10


def test_a_prediction_is_drafted_far_ahead_even_without_lookup(tiny_model, monkeypatch):
    monkeypatch.setattr(StepCosts, "learn", lambda *_: None)
    fields = {"prompt": [1, 2], "max_tokens": 400, "sampling": Sampling(2.0), "ignore_eos": True}
    [text] = generate(make_engine(tiny_model), [Request(**fields)])
    prediction = [*text[:90], 5, 6, 7, *text[90:200], *text[204:300], 9, *text[301:]]
    engine, policy = make_engine(tiny_model), LengthController(StepCosts({1: 1.0, 64: 1.5}))
    engine.driver.speculator = Speculator(policy, None, use_lookup=False)
    assert generate(engine, [Request(prediction=prediction, **fields)]) == [text]
    assert engine.stats.accepted_by_source["prediction"] > 0.9 * len(text)
    assert engine.stats.accepted_by_position[31] > 5


def test_the_openai_client_gets_its_two_counts(drafting_server):
    server, question = drafting_server, "Name the planets of the solar system."
    plain = server.chat(question)
    text, before = plain.choices[0].message.content, server.accepted("prediction")
    assert plain.usage.completion_tokens_details is None
    wrong = " And now for something completely different"
    parts = [{"type": "text", "text": part} for part in (text, wrong)]
    reply = server.chat(question, prediction={"type": "content", "content": parts})
    assert reply.choices[0].message.content == text
    counts = reply.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens >= reply.usage.completion_tokens - 1
    assert counts.rejected_prediction_tokens == 6
    assert server.accepted("prediction") - before > counts.accepted_prediction_tokens / 3

    fields = {"messages": [{"role": "user", "content": question}], "max_tokens": 48, "n": 2}
    fields |= {"prediction": {"type": "content", "content": text + wrong}}
    usage = server.chunks(CHAT, **fields, stream_options={"include_usage": True})[-1]["usage"]
    assert usage["completion_tokens_details"] == {
        "accepted_prediction_tokens": 2 * counts.accepted_prediction_tokens,
        "rejected_prediction_tokens": 12,
    }


@pytest.mark.parametrize(
    "prediction", [{"type": "audio", "content": "a"}, {"content": 5}, {"content": "a b " * 9000}]
)
def test_a_bad_prediction_is_refused_by_name(drafting_server, prediction):
    reply = drafting_server.http.post(TEXT, json={"prompt": "a", "prediction": prediction})
    assert reply.status_code == 400
    assert reply.json()["error"]["param"].startswith("prediction")
