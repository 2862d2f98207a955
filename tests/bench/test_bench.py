"""The measuring tools. Their figures are checked for sense, never for speed."""

import json
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import httpx
import pytest

from paradraft.bench import comparison
from paradraft.bench.comparison import summarize
from paradraft.bench.counters import Counters
from paradraft.bench.endpoint import Contender, Run
from paradraft.bench.loops import is_looping
from paradraft.text.prompt_files import Chat
from support.processes import run_cli


@pytest.fixture
def prompts(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"What is {n} + 17? Explain."}]} for n in (4, 9)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "sums.jsonl"


@pytest.fixture
def peer():
    """Another maker's server, which has no metrics and refuses our own fields."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if self.path == "/v1/models" else 404, '{"data": [{"id": "peer"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            events = [
                {"choices": [{"delta": {"content": "Hi"}}]},
                {"usage": {"completion_tokens": 2}},
            ]
            text = (
                "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
            )
            self.reply(400 if {"speculation", "cache_salt"} & set(body) else 200, text)

        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever).start()
        yield f"http://127.0.0.1:{http_server.server_port}/v1"
        http_server.shutdown()


def test_the_arithmetic():
    loop = "".join(f"Step {n}: take the next of the apples away. " for n in range(9))
    plain = [Run("a", 11, 1.0, 3.0, Counters()), Run("b", 9, 2.0, 5.0, Counters())]
    fast = [
        Run("a", 11, 1.0, 2.0, Counters(4, Counter({0: 4, 1: 2}), 4, {"head": 0.25}), 0.5),
        Run(loop, 9, 2.0, 3.0, Counters(4, Counter({0: 3}), 6, {"head": 0.75}), 1.5),
    ]
    first, result = summarize(["plain", "fast"], list(zip(plain, fast, strict=True)))
    assert (result.tokens_per_second, result.speed_up) == (4, 1.6)
    assert (result.decode_tokens_per_second, result.median_first_token_ms) == (9, 1500)
    assert (result.accepted_length, result.acceptance_by_position) == (2, [7 / 8, 2 / 8])
    assert (result.num_equal_texts, result.num_prompts_without_loops) == (1, 1)
    assert [one.tokens_per_second_without_loops for one in (first, result)] == [11 / 3, 11 / 2]
    assert (result.step_ms_by_stage, result.floor_ms) == ({"head": 100}, 1000)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_part_of_the_text(key):
    deltas = [{"role": "assistant"}, {key: "Hm. "}, {"content": "Hi"}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"usage": {"completion_tokens": 3}})
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=stream))
    contender = Contender("a", httpx.Client(base_url="http://a", transport=transport), "a", None)
    assert contender.stream(Chat([]), {}).text == "Hm. Hi"


def test_code_and_prose_are_no_loops():
    source = Path(comparison.__file__).read_text()
    assert not any(map(is_looping, ["", "Yes.", source]))
    assert is_looping(source[:900] + 3 * source[900:1200])


def test_it_compares_plain_speculative_and_a_peer(server, peer, prompts):
    hits = server.metric("vllm:prefix_cache_hits_total")
    arguments = ["bench", "--prompts", prompts, "--url", server.url, "--max-tokens", 24]
    report = run_cli(*arguments, "--url", peer, "--temperature", 0.5, "--json").stdout
    plain, speculative, other = json.loads(report)["results"]
    assert plain["accepted_length"] is None
    assert speculative["accepted_length"] > 1.2
    assert 0 < speculative["acceptance_by_position"][0] <= 1
    assert (speculative["num_equal_texts"], speculative["num_tokens"]) == (2, plain["num_tokens"])
    assert (other["num_equal_texts"], other["num_tokens"]) == (0, 4)
    assert server.metric("vllm:prefix_cache_hits_total") == hits

    for result, idle_stages in ((plain, {"hop", "draft_pass"}), (speculative, set())):
        stages = result["step_ms_by_stage"]
        assert len(stages) == 7
        assert {stage for stage, ms in stages.items() if ms <= 0} == idle_stages
        num_steps = (result["num_tokens"] - 2) / (result["accepted_length"] or 1)
        all_ms = 1000 * result["num_tokens"] / result["tokens_per_second"]
        assert num_steps * sum(stages.values()) < all_ms
        assert min(result["floor_ms"], result["gateway_ms"]) > 0
    assert (other["step_ms_by_stage"], other["floor_ms"]) == ({}, None)
    assert server.metric("paradraft:weight_bytes") == pytest.approx(269e6, rel=0.001)

    tables = run_cli(*arguments, "--prompts", prompts).stdout
    assert (tables.count("2 of 2"), tables.count("4 of 4"), tables.count("| Floor")) == (4, 2, 3)


def test_a_sweep_has_plain_adaptive_and_fixed_lengths_at_each_load(tiny_model, prompts, tmp_path):
    result = run_cli(
        *("bench", "--prompts", prompts, "--model", tiny_model, "--drafter", "lookup"),
        *("--fixed-lengths", 2, "--concurrency", 6, 1, "--repeats", 2, "--max-tokens", 20),
        *("--json", "--plot", tmp_path / "load.svg"),
    )
    assert result.returncode == 0, result.stderr
    points, names = json.loads(result.stdout)["points"], ["plain", "lookup", "lookup, fixed at 2"]
    assert [(p["concurrency"], p["name"]) for p in points] == [*product([1, 6], names)]
    for point in points:
        assert (
            point["num_equal_texts"]
            == point["num_requests"]
            == 2 * max(4, 3 * point["concurrency"])
        )
        users_at_once = point["tokens_per_second"] / point["tokens_per_second_per_user"]
        assert 0 < users_at_once <= point["concurrency"]
    assert all(f">{name}<" in (tmp_path / "load.svg").read_text() for name in names)


def test_sweeps_of_servers_that_ran_apart_share_a_plot(server, prompts, tmp_path):
    flags = ["--prompts", prompts, "--url", server.url, "--concurrency", 2, "--repeats", 1]
    flags += [
        "--max-tokens",
        2,
        "--results",
        tmp_path / "all.jsonl",
        "--plot",
        tmp_path / "all.svg",
    ]
    for name in ("earlier", "later"):
        assert run_cli("bench", *flags, "--name", name).returncode == 0
    assert all(f">{name}<" in (tmp_path / "all.svg").read_text() for name in ("earlier", "later"))
    saved = (tmp_path / "all.jsonl").read_text()
    (tmp_path / "all.jsonl").write_text(saved.replace('"format_version": 1', '"format_version": 2'))
    assert "line 1, is not a saved sweep" in run_cli("bench", *flags).stderr


def test_a_prompt_that_is_too_long_is_named_before_measuring(server, prompts, tmp_path):
    (tmp_path / "long.txt").write_text("Hi\n" + "word " * 9000)
    result = run_cli("bench", "--prompts", prompts, tmp_path / "long.txt", "--url", server.url)
    assert (result.returncode, result.stdout) == (2, "")
    assert "long.txt, line 2" in result.stderr


def test_an_endpoints_refusal_is_shown(server, prompts):
    result = run_cli("bench", "--prompts", prompts, "--url", server.url, "--model", "other")
    assert result.returncode == 2
    assert "'other' does not exist" in result.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--no-lookup"], "--no-lookup is for the servers that --drafter starts"),
        (["--repeats", "2"], "needs --concurrency"),
        (["--plot", "plot.bmp"], ".png"),
        (["--plot", "nowhere/plot.png"], "no folder nowhere"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_before_measuring(prompts, flags, named):
    result = run_cli("bench", "--prompts", prompts, "--url", "unreachable", *flags)
    assert (result.returncode, named in result.stderr) == (2, True)


def test_the_locust_users_finish_their_streams_or_hang_up(server, tmp_path):
    options = f"-f loadtest/locustfile.py --headless -u 4 -r 4 -t 3s -s 100 -H {server.url}"
    command = [sys.executable, "-m", "locust", *options.split(), "--json-file", tmp_path / "out"]
    subprocess.run(command, check=True, timeout=150, cwd=Path(__file__).parents[2])
    rows = {row["name"]: row for row in json.loads((tmp_path / "out.json").read_text())}
    assert rows["whole answer"]["num_requests"] >= 3
    assert rows["whole answer"]["num_failures"] == 0
    assert rows["first token"]["num_requests"] > rows["per output token"]["num_requests"] > 0
