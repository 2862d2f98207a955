"""The default model and its drafter on vLLM, against the native engine."""

import pytest

from paradraft import LLM, SamplingParams
from support.processes import CHAT, ask, serving, wait_until

FLAGS = ["--no-lookup", "--num-speculative-tokens=4", "--draft-timeout-ms=20000"]
STORY = (
    "A baker sells 24 rolls a day for $2 each. On Saturdays he also sells 10 cakes for $15 each, "
    "and on Sundays his shop is closed. Flour and sugar cost him $12 a day. "
    "How much does he earn in a week?"
)


@pytest.fixture(scope="module")
def native(smollm):
    with serving(*FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def server(smollm):
    with serving("--engine=vllm", "--max-model-len=1024", *FLAGS) as server:
        yield server


def answer(server, question, **fields):
    body = {"messages": ask(question), "temperature": 0, "max_tokens": 56, "return_metrics": True}
    reply = server.post(CHAT, **body | fields)
    length = reply["metrics"]["speculative_decoding"]["mean_acceptance_length"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], length, cached


def test_the_text_and_the_accepted_length_are_the_native_engines_also_after_a_hit(server, native):
    text, length, _ = answer(native, STORY)
    cold, warm = answer(server, STORY), answer(server, STORY)
    assert cold == (text, pytest.approx(length, rel=0.1), 0)
    assert warm == (text, pytest.approx(cold[1], rel=0.05), 64)
    assert length > 1.8
    assert server.accepted() > 40


def test_the_drafter_is_killed_in_mid_stream_and_the_text_is_unchanged(server, native):
    question, pieces, before = "What is 12 times 4? Explain step by step.", [], server.accepted()
    is_alive = True
    for chunk in server.chat(question, max_tokens=24, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if is_alive and server.accepted() > before:
            server.worker("drafter").kill()
            is_alive = False
    assert "".join(pieces) == native.answer(question, max_tokens=24)
    assert server.metric("paradraft:drafter_misses_total") == 1
    wait_until(lambda: server.metric("paradraft:drafter_available"), 120)


def test_the_python_api_drafts_on_vllm_too(native):
    settings = {"max_model_len": 256, "lookup": False, "num_speculative_tokens": 4}
    with LLM(engine="vllm", **settings) as llm:
        (result,) = llm.chat(ask(STORY), SamplingParams(temperature=0, max_tokens=16))
    assert result.outputs[0].text == native.answer(STORY, max_tokens=16)
    assert result.speculation.num_accepted_draft_tokens > 2


def test_a_language_model_a_prediction_and_past_answers_draft_on_vllm(native):
    flags = ["--engine=vllm", "--max-model-len=256", "--drafter=self", *FLAGS[1:]]
    text = native.answer(STORY, max_tokens=20)
    with serving(*flags) as server:
        for source, fields in [
            ("model", {"user": "me"}),
            ("prediction", {"prediction": {"type": "content", "content": text}}),
            ("suffix", {"user": "me"}),
        ]:
            assert server.answer(STORY, max_tokens=20, **fields) == text
            wait_until(lambda source=source: server.accepted(source) > 3)
