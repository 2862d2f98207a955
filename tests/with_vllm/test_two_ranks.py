"""The gateway's features on vLLM, with tensor parallelism under Ray and the length controller."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import VllmSettings
from paradraft.verifier.vllm.loading import load_engine
from paradraft.verifier.vllm.options import PluginOptions
from support.drafters import random_network, save_network
from support.models import load_reference, save_changed, source_of
from support.processes import CHAT, TEXT, ask, has_ended, run_cli, serving, wait_until

# The bias keeps a random model's text to a few tokens, which lookup can then foresee.
NARROW = {"prompt": [5, 6, 7] * 6, "logit_bias": {"5": 40, "6": 30}, "max_tokens": 24}
CURSED = 260  # no text has it


@pytest.fixture(scope="module")
def server(qwen3, tmp_path_factory):
    def curse(tensors):
        tensors["model.embed_tokens.weight"][CURSED] = torch.nan

    model = save_changed(tmp_path_factory.mktemp("cursed"), qwen3, curse)
    network = random_network(qwen3, "dspark", [5])  # the likeliest token, whatever its weights
    network.confidence_head["proj"].bias.data.fill_(20)
    drafter = save_network(tmp_path_factory.mktemp("drafter"), network)
    flags = ["--engine=vllm", "--tensor-parallel-size=2", "--engine-arg=seed=1", "--threads=1"]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    flags += ["--drafter", drafter, "--draft-timeout-ms=9000", "--no-enable-prefix-caching"]
    with serving(model, *flags, ray=True, env=env) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 2, "seed": 3, "n": 2, "logit_bias": {"5": 40, "6": 37}, "min_p": 0.01},
        {"frequency_penalty": 1, "repetition_penalty": 1.1, "min_tokens": 9, "stop_token_ids": [7]},
    ],
    ids=["greedy", "seeded", "penalised"],
)
def test_drafts_are_accepted_and_change_no_text(server, fields):
    choices = server.both_ways(TEXT, **NARROW | fields)["choices"]
    assert len({choice["text"] for choice in choices}) == fields.get("n", 1)


def test_logprobs_are_those_of_transformers(server, qwen3):
    fields = {"echo": True, "logprobs": 2, "temperature": 0, "return_token_ids": True}
    (choice,) = server.post(TEXT, **NARROW, **fields)["choices"]
    tokens = torch.tensor(NARROW["prompt"] + choice["token_ids"])
    expected = load_reference(qwen3)(tokens[None]).logits[0, :-1].log_softmax(1)
    scored = expected.gather(1, tokens[1:, None])[:, 0].tolist()
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(scored, abs=1e-3)
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)

    (echo,) = server.post(TEXT, **NARROW | fields | {"max_tokens": 0})["choices"]
    assert echo["logprobs"]["token_logprobs"][1:] == pytest.approx(scored[:17], abs=1e-3)
    assert (echo["token_ids"], echo["finish_reason"]) == ([], "length")


def test_grammars_and_tools_are_enforced(server):
    pattern = "(abc){8}[0-9]"
    reply = server.both_ways(TEXT, prompt="abcabc", structured_outputs={"regex": pattern})
    assert re.fullmatch(pattern, reply["choices"][0]["text"])
    schema = {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    function = {"name": "f", "parameters": schema | {"additionalProperties": False}}
    tools = {"tools": [{"function": function}], "tool_choice": {"function": {"name": "f"}}}
    (choice,) = server.post(CHAT, messages=ask("Hi"), max_tokens=80, **tools)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]).keys() == {"a"}


def test_what_vllm_cannot_do_is_refused(server):
    rules = "\n".join(f'r{n}: "a" r{n + 1}' for n in range(1100))
    wide = {"properties": {f"p{n}": {} for n in range(451)}}
    for fields, cause in [
        ({"structured_outputs": {"grammar": f'start: r0\n{rules}\nr1100: "b"'}}, "1000 lines"),
        ({"structured_outputs": {"json": wide}}, "this server takes 450"),
        ({"prompt": [5] * 512, "max_tokens": 0, "echo": True}, "room for one token"),
    ]:
        response = server.http.post(TEXT, json={"prompt": "a", **fields})
        assert (response.status_code, cause in response.text) == (400, True), response.text


def test_the_widest_object_is_served(server):
    wide = {"type": "object", "properties": {f"p{n}": {"const": 1} for n in range(450)}}
    fields = {"structured_outputs": {"json": wide | {"additionalProperties": False}}}
    (choice,) = server.post(TEXT, prompt="a", max_tokens=30, logit_bias={93: -100}, **fields)[
        "choices"
    ]
    assert ", " in choice["text"]


def test_nan_logits_fail_their_own_request_in_a_batch_with_drafts(server):
    expected = server.post(TEXT, **NARROW, temperature=0)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.post, TEXT, **NARROW, temperature=0)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        response = server.http.post(TEXT, json={"prompt": [5, CURSED]})
    assert (response.status_code, "logits are NaN" in response.text) == (500, True)
    assert beside.result()["choices"] == expected["choices"]


def test_prefix_caching_can_be_turned_off(server):
    for _ in range(2):
        usage = server.post(TEXT, prompt=[5] * 100, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_client_that_leaves_frees_its_request_and_the_metrics_follow(server):
    body = NARROW | {"max_tokens": 490, "stream": True}
    with server.http.stream("POST", TEXT, json=body):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        assert server.metric("vllm:kv_cache_usage_perc") > 0
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0, 5)
    assert server.metric("paradraft:speculation_speedup") > 0
    # A second rank's handshake would have ended the first's epoch.
    assert server.metric("paradraft:drafter_misses_total") == 0
    assert server.accepted("model") > 0


def test_check_compares_greedy_requests(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("a" * 40)
    flags = ["--prompts", tmp_path / "prompts.txt", "--url", server.url, "--max-tokens", 12]
    result = run_cli("check", *flags)
    assert re.match(r"1 requests.*\n0 differ from plain decoding in their tokens", result.stdout)
    assert "only greedy" in run_cli("check", *flags, "--temperature=1").stderr


def test_no_process_listens_outside_or_outlives_the_server(server):
    family = server.process.children(recursive=True)
    assert len(family) >= 5
    hosts = {
        c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"
    }
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    server.process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("no-such-thing=1", "unrecognized"),
        ("max_model_len=9", "give --max-model-len"),
        ("distributed-executor-backend=ray", "sets distributed_executor_backend itself"),
        ("dtype=wide", "invalid choice"),
    ],
)
def test_a_wrong_engine_argument_is_named(qwen3, argument, cause):
    with pytest.raises(UserError, match=cause):
        load_engine(source_of(qwen3), VllmSettings(engine_arg=[argument]), PluginOptions(), None)
