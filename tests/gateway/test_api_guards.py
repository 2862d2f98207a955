"""One client's behaviour, however odd, is no other client's problem."""

import asyncio
import json
import random
import socket
from contextlib import ExitStack, contextmanager

import pytest

from paradraft.gateway import streaming
from paradraft.gateway.dialects.openai import OpenAi
from paradraft.text.completion import ChoiceDelta
from paradraft.text.message import Delta
from paradraft.text.planning import Limits, plan_job
from paradraft.text.served_model import ServedModel
from support.models import save_tiny_model, source_of
from support.processes import CHAT, TEXT, ask, serving, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
BYSTANDER = {"prompt": "abc" * 9, "max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("long"), "qwen3", max_position_embeddings=2**15)
    (model / "generation_config.json").write_text('{"max_new_tokens": 8}')
    flags = ["--num-speculative-tokens=4", "--threads=1", "--max-num-seqs=8", "--api-key=key"]
    with serving(model, *flags) as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


@contextmanager
def never_reading(server, body):
    content, (host, port) = json.dumps(body), server.process.address.split(":")
    head = f"POST {TEXT} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer key\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((host, int(port)))
        client.sendall(f"{head}content-length: {len(content)}\r\n\r\n{content}".encode())
        yield


def num_open(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


def test_every_route_that_reads_text_needs_the_key(server):
    for path in (CHAT, TEXT, "/tokenize", "/detokenize"):
        assert server.http.post(path, json={}, headers={"authorization": ""}).status_code == 401
    assert server.http.get("/tokenizer_info", headers={"authorization": ""}).status_code == 401


def test_a_client_that_stops_reading_holds_up_nobody(server):
    before = server.metric("vllm:generation_tokens_total")
    with never_reading(server, ENDLESS | {"logprobs": 20, "n": 8, "max_tokens": 1800}):
        # Its reply is some 10 MB, which no socket holds.
        wait_until(lambda: server.metric("vllm:generation_tokens_total") - before >= 8 * 1800, 120)
        server.both_ways(TEXT, **BYSTANDER)


def test_a_client_that_never_reads_again_is_dropped(monkeypatch, tiny_model):
    monkeypatch.setattr(streaming, "MAX_STALL_SECONDS", 0.01)
    closed = []

    async def pieces():
        try:
            yield ChoiceDelta(0, Delta("a"), [1], (), None)
        finally:
            closed.append(True)

    async def block(message=None):
        if not message or message["type"] == "http.response.body":
            await asyncio.Event().wait()

    model = ServedModel(source_of(tiny_model))
    job, make_reply = OpenAi().parse(TEXT, b'{"prompt": "a", "stream": true}', "", model)
    plan = plan_job(job, model, Limits(300, 300))
    response = streaming.CompletionResponse(plan, make_reply(plan, "1"), "1", pieces())
    asyncio.run(response({}, block, block))
    assert closed


def test_a_full_queue_refuses_at_once_and_empties_when_its_clients_leave(server):
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(never_reading(server, ENDLESS | {"prompt": ["a"] * 256}))
        wait_until(lambda: num_open(server) == 1024)
        refusal = server.http.post(TEXT, json=BYSTANDER)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert refusal.json()["error"]["code"] == "overloaded"
    wait_until(lambda: num_open(server) == server.metric("vllm:kv_cache_usage_perc") == 0)
    server.both_ways(TEXT, **BYSTANDER)


def test_others_are_served_while_a_large_schema_compiles(server):
    fields = {f"field_{n}": {"type": "integer", "minimum": n, "maximum": n**3} for n in range(2500)}
    schema = {"properties": fields, "required": list(fields), "type": "object"}
    body = {"messages": ask("Hi"), "structured_outputs": {"json": schema}, "max_tokens": 1}
    with server.http.stream("POST", TEXT, json=ENDLESS | {"speculation": False}):
        before = server.metric("vllm:generation_tokens_total")
        assert server.post(CHAT, **body)["choices"][0]["message"]["content"] == "{"
        assert server.metric("vllm:generation_tokens_total") - before > 100


def test_fields_at_their_extremes_are_served_or_refused_in_any_combination(server):
    """Few of schemathesis's bodies get as far as the engine."""
    extremes = {
        "n": [1, 3],
        "max_tokens": [0, 1, 20],
        "min_tokens": [1, 20],
        "temperature": [0, 1e-30, 2],
        "top_p": [1e-30, 1],
        "top_k": [1, 2**31 - 1],
        "min_p": [1e-300, 1],
        "seed": [-(2**63), 2**63 - 1],
        "repetition_penalty": [0.01, 100],
        "frequency_penalty": [-2, 2],
        "logit_bias": [{"0": 100}, dict.fromkeys(map(str, range(261)), -100)],
        "stop": ["a", ["\ufffd", "b" * 256]],
        "stop_token_ids": [[260], list(range(256))],
        "logprobs": [0, 20],
        "prompt_logprobs": [0, 20],
        "echo": [True],
        "ignore_eos": [True],
        "stream": [True],
        "structured_outputs": [{"regex": "é*"}, {"choice": ["", "a"]}, {"json_object": True}],
    }
    rng, statuses = random.Random(0), []
    for _ in range(200):
        body = {name: rng.choice(extremes[name]) for name in rng.sample(list(extremes), 5)}
        response = server.http.post(TEXT, json={"prompt": rng.choice(["a", [[260], [0]]]), **body})
        statuses.append(response.status_code)
        assert response.status_code == 400 or '"error"' not in response.text, (body, response.text)
    assert statuses.count(200) > 140
