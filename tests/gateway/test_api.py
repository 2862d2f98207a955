"""The default server, as the openai client sees it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from paradraft.core.settings.engine import DEFAULT_MODEL
from support.models import load_reference
from support.processes import wait_until

QUESTION = "Mia has 14 pencils and buys 3 packs of 6 more. How many pencils does she have now?"
MESSAGES = [{"role": "user", "content": QUESTION}]
ENDLESS = {"messages": MESSAGES, "max_tokens": 8000, "ignore_eos": True}


def test_the_text_is_that_of_transformers_and_drafts_were_accepted(server, smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    num_prompt_tokens = prompt["input_ids"].shape[1]
    expected = load_reference(smollm).generate(**prompt, max_new_tokens=48)[0, num_prompt_tokens:]

    before = server.accepted()
    reply = server.chat(QUESTION)
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.usage.prompt_tokens == num_prompt_tokens
    assert reply.usage.completion_tokens == len(expected)
    assert server.accepted() - before > len(expected) / 4


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.7, "seed": -2}, {"temperature": 1, "top_p": 0.9, "seed": 2**63}],
    ids=str,
)
def test_speculation_does_not_change_the_text(server, settings):
    drafts = server.metric("vllm:spec_decode_num_drafts_total")
    plain = server.answer(QUESTION, speculation=False, **settings)
    assert server.metric("vllm:spec_decode_num_drafts_total") == drafts
    before = server.accepted()
    assert server.answer(QUESTION, **settings) == plain
    assert server.accepted() > before


def test_load_does_not_change_the_text(server):
    def ask(seed, **settings):
        question = f"What is {seed + 3} times 12? Explain."
        return server.answer(question, temperature=0.8, seed=seed, max_tokens=24, **settings)

    alone = [ask(seed, speculation=False) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == alone


def test_sampling_settings_reach_the_verifier(server):
    def ask(**settings):
        return server.answer("Tell a story.", max_tokens=12, **settings)

    assert ask(temperature=2) != ask(temperature=2)
    assert ask(temperature=2, extra={"top_k": 1}) == ask(temperature=2, top_p=1e-6) == ask()


def test_a_stream_carries_the_same_text_and_ends_with_usage(server):
    server.chat(QUESTION, max_tokens=1)  # so that both find the prompt cached
    whole = server.chat(QUESTION)
    *chunks, last = server.chat(QUESTION, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    reasons = [choice.finish_reason for choice in choices]
    assert reasons == [None] * (len(choices) - 1) + [whole.choices[0].finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) < whole.usage.completion_tokens  # steps brought several tokens


def test_text_completions_take_text_or_ids_and_stream(server, smollm):
    def create(prompt, **settings):
        settings = {"model": DEFAULT_MODEL, "prompt": prompt, "temperature": 0, **settings}
        return server.client.completions.create(**settings)

    prompt = "One, two, three,"
    reply = create(prompt)
    text = reply.choices[0].text
    assert text.startswith(" four")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")
    assert create(AutoTokenizer.from_pretrained(smollm).encode(prompt)).choices[0].text == text
    assert "".join(chunk.choices[0].text for chunk in create([prompt], stream=True)) == text


def test_a_stop_string_cuts_the_text_as_it_does_without_speculation(server):
    text = server.answer(QUESTION)
    stop = text[61:68]
    stopped, plain = (server.chat(QUESTION, stop=stop, speculation=on) for on in (True, False))
    assert stopped.choices[0].message.content == text[: text.index(stop)]
    assert stopped.choices[0].finish_reason == "stop"
    assert (stopped.choices, stopped.usage) == (plain.choices, plain.usage)


def test_the_end_of_sequence_stops_unless_ignored(server):
    question = "What is the capital of France?"
    stopped = server.chat(question, max_tokens=None)
    assert stopped.choices[0].finish_reason == "stop"
    assert "<|im_end|>" not in stopped.choices[0].message.content
    limit = stopped.usage.completion_tokens + 5
    longer = server.chat(
        question, max_tokens=None, max_completion_tokens=limit, extra={"ignore_eos": True}
    )
    assert (longer.choices[0].finish_reason, longer.usage.completion_tokens) == ("length", limit)


def test_what_common_clients_send_is_accepted(server):
    body = {
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}],
        "max_completion_tokens": 3,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        **{"n": 1, "stop": None, "logprobs": None, "repetition_penalty": 1.0, "user": "u"},
    }
    *events, done = server.http.post("/v1/chat/completions", json=body).text.strip().split("\n\n")
    counts = [json.loads(event[6:])["usage"]["completion_tokens"] for event in events]
    assert (counts[0], counts[-1], done) == (1, 3, "data: [DONE]")


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 129},
        {"top_logprobs": 2},
        {"top_logprobs": 21},
        {"logprobs": 0},
        {"presence_penalty": 2.5},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [{"function": {"name": "f"}}] * 2},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
        {"chat_template_kwargs": {"messages": []}},
        {"logit_bias": {"one": 1}},
        {"logit_bias": {"1": 101}},
        {"stop": ["a"] * 33},
        {"bad_words": ["a"]},
        {"priority": 2**63},
        {"reasoning_effort": "some"},
        {"max_token": 5},
        {"topP": 0.5},
        {"temprature": 0},
        {"stop_sequences": ["a"]},
        {"functions": [{"name": "f"}]},
        {"top_k": 1.5},
        {"truncate_prompt_tokens": 5},
        {"guided_choice": ["a"]},
        {"temperature": -1},
        {"top_p": 1.5},
        {"max_tokens": 0},
        {"seed": 2**64},
        {"stream": "yes"},
        {"messages": []},
        pytest.param({"messages": MESSAGES * 5000}, id="many messages"),
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_named(server, fields):
    response = server.http.post("/v1/chat/completions", json={"messages": MESSAGES, **fields})
    error, (name,) = response.json()["error"], fields
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(name)
    assert name in error["message"]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b'{"prompt": ', 400, "Invalid JSON"),
        (b"[1]", 400, "not a valid JSON object"),
        (b"\xff", 400, "Invalid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": ""}', 400, "empty"),
        (b'{"prompt": ["a", 1]}', 400, "a list of token ids"),
        (b'{"prompt": ["a", "b", "c"], "n": 100}', 400, "more than 256"),
        (b'{"prompt": "a", "n": 99, "logprobs": 9, "max_tokens": 8000}', 400, "4194304 logprobs"),
        (b'{"prompt": "a", "max_tokens": 0}', 400, "needs 'echo'"),
        (b'{"prompt": "a", "max_tokens": 3, "min_tokens": 4}', 400, "min_tokens is above"),
        (b'{"prompt": "a", "logit_bias": {"49152": 1}}', 400, "logit_bias is outside"),
        (b'{"prompt": "a", "stop_token_ids": [-1]}', 400, "stop_token_ids is outside"),
        (b'{"prompt": "a", "prompt_logprobs": 1, "stream": true}', 400, "prompt_logprobs"),
        (b'{"prompt": [-1]}', 400, "vocabulary"),
        (b'{"prompt": [49152], "stream": true}', 400, "vocabulary"),
        (b'{"prompt": "a", "model": "other"}', 404, "'other' does not exist"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, "larger than", id="huge"),
    ],
)
def test_a_bad_body_gets_a_clear_error(server, body, status, named):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("num_words", [9000, 800_000])
def test_an_overlong_prompt_harms_no_other_request(server, num_words):
    stream = server.chat(QUESTION, stream=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as refusal:
        server.chat("word " * num_words, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert int(re.search(r"at least (\d+)", refusal.value.message)[1]) < 40_000  # then it gave up
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == server.answer(QUESTION)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    before = server.metric("vllm:generation_tokens_total")
    if stream:
        with server.http.stream("POST", "/v1/chat/completions", json={**ENDLESS, "stream": True}):
            assert server.metric("vllm:num_requests_running") == 1
    else:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/chat/completions", json=ENDLESS, timeout=1)
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 4000


def test_probes_models_and_metrics(server):
    assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert server.client.models.retrieve(DEFAULT_MODEL).max_model_len == 8192
    assert server.http.get("/v1/nothing").json()["error"]["message"] == "Not Found"

    server.chat(QUESTION)
    names = [
        "generation_tokens_total",
        "request_success_total",
        "time_to_first_token_seconds_count",
    ]
    before = [server.metric(f"vllm:{name}", model_name=DEFAULT_MODEL) for name in names]
    hits = server.metric("vllm:prefix_cache_hits_total")
    usage = server.chat(QUESTION).usage
    gains = [server.metric(f"vllm:{name}") - old for name, old in zip(names, before, strict=True)]
    assert gains == [usage.completion_tokens, 1, 1]
    assert server.metric("vllm:prefix_cache_hits_total") - hits >= usage.prompt_tokens - 32
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert accepted == server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    assert accepted == sum(
        map(server.accepted, ["model", "lookup", "suffix", "prediction", "markup", "grammar"])
    )
