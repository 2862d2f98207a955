"""`paradraft serve` as a whole: starting, refusing to, and ending."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from paradraft.drafter.local import LocalDrafter
from paradraft.model_files import BUNDLED, DEFAULT_MODEL
from paradraft.verifier.native.loading import MIN_DEFAULT_CACHE_BYTES
from support.models import make_backend
from support.processes import run_cli, serving, wait_until


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def new_server(smollm):
    with serving(stderr=subprocess.PIPE) as server:
        yield server


def test_three_processes_listen_on_loopback_within_3_gb(new_server):
    server = new_server
    server.chat("Hello")
    processes = [server.process, server.worker("verifier"), server.worker("drafter")]
    for process in processes:
        (listener,) = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listener.laddr.ip.removeprefix("::ffff:") == "127.0.0.1"
    drafter = LocalDrafter(BUNDLED, DEFAULT_MODEL, backend := make_backend())
    caches_when_full = 1.1 * MIN_DEFAULT_CACHE_BYTES  # a tenth for tapped states
    caches_when_full += drafter.cache.num_free * backend.bytes_per_block(drafter.config.decoder)
    assert sum(process.memory_info().rss for process in processes) + caches_when_full < 3e9
    assert not any("libtorch" in region.path for region in server.process.memory_maps())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(tiny_model, tiny_drafter, stop):
    options = {"start_new_session": True, "stderr": subprocess.PIPE}
    with serving(tiny_model, "--drafter", tiny_drafter, **options) as server:
        server.chat("Hello")
        children = server.process.children(recursive=True)
        assert len(children) == 2
        os.killpg(server.process.pid, stop)  # as a terminal does
        assert server.process.wait(20) == (-stop if stop == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_ended, children)))
        assert "Traceback" not in server.process.stderr.read()


def test_stopping_tells_the_clients_that_are_still_waiting(new_server):
    endless = {"max_tokens": 8000, "extra": {"ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(new_server.chat, "Hello", **endless)
        streamed = pool.submit(list, new_server.chat("Hello", stream=True, **endless))
        wait_until(lambda: new_server.metric("vllm:num_requests_running") == 2)
        new_server.process.send_signal(signal.SIGINT)
        assert all("shutting down" in str(call.exception()) for call in (whole, streamed))
    assert new_server.process.wait(20) == 0
    assert "Traceback" not in new_server.process.stderr.read()


def test_the_verifiers_death_ends_streams_with_an_error_and_the_server_too(smollm):
    with serving("--drafter", "none", stderr=subprocess.PIPE) as server:
        stream = server.chat("Hello", stream=True, max_tokens=8000, extra={"ignore_eos": True})
        assert server.metric("vllm:spec_decode_num_drafts_total") == 0
        assert server.metric("paradraft:speculation_off", reason="no_drafter") == 1
        server.worker("verifier").kill()
        with pytest.raises(openai.APIError, match="verifier is unavailable"):
            list(stream)
        assert server.process.wait(20) != 0
        assert "The verifier died" in server.process.stderr.read()


def test_another_model_gets_lookup_and_its_flags_are_honoured(server, smollm):
    flags = ["--num-speculative-tokens", 6, "--max-model-len", 200, "--api-key", "key"]
    question = "Repeat this three times: The quick brown fox jumps over the lazy dog."
    with serving(smollm, *flags) as beside:
        assert len(beside.process.children()) == 1
        assert beside.answer(question) == server.answer(question)
        assert beside.accepted("lookup") > beside.accepted("model") == 0
        assert beside.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5")
        with pytest.raises(openai.BadRequestError, match="200 tokens"):
            beside.chat(question, max_tokens=190)
        assert beside.http.get("/v1/models").status_code == 401
        with pytest.raises(openai.AuthenticationError):
            beside.client.with_options(api_key="wrong").models.list()


def test_a_drafter_in_the_verifiers_process_gives_the_same_text(server):
    flags = ["--drafter-in-process", "--draft-sample-method", "probabilistic", "--no-lookup"]
    question = "A farm has 12 cows and 3 times as many hens. How many animals are there?"
    with serving(*flags, "--num-speculative-tokens", 3) as beside:
        assert len(beside.process.children()) == 1
        seeded = {"temperature": 0.7, "seed": 1}
        assert beside.answer(question, **seeded) == server.answer(question, **seeded)
        before = beside.accepted()
        beside.answer(question, temperature=0.7, extra={"ignore_eos": True})
        assert beside.accepted() > before > 0


def test_drafting_pauses_under_load_and_a_running_request_gets_it_back(smollm):
    def is_paused():
        return server.metric("paradraft:speculation_off", reason="load")

    def join(users):
        body = {"prompt": "Mia has 14 pencils and buys 6 more. So", "temperature": 0.3}
        body |= {"max_tokens": 8000, "ignore_eos": True, "stream": True}
        users.enter_context(server.http.stream("POST", "/v1/completions", json=body))

    with serving("--threads", 1, "--no-lookup") as server, ExitStack() as first:
        join(first)
        with ExitStack() as crowd:
            for _ in range(30):
                join(crowd)
            wait_until(is_paused, seconds=120)
        before = server.accepted()
        wait_until(lambda: not is_paused() and server.accepted() > before + 50, seconds=120)
        assert server.metric("vllm:num_requests_running") == 1
        wait_until(lambda: server.metric("paradraft:speculation_speedup") > 1.05, seconds=120)


def assert_refused(result, named):
    assert result.returncode == 2
    assert named in result.stderr
    assert "Traceback" not in result.stderr


def test_a_taken_port_is_named(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run_cli("serve", tiny_model, "--port", port), f"listen on 127.0.0.1:{port}")
        assert_refused(run_cli("verifier", tiny_model, "--port", port), "the port is taken")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["./missing"], "Cannot find './missing'"),
        (["nobody/missing"], "Cannot find 'nobody/missing'"),
        (["TINY", "--drafter", "bundled"], "made for HuggingFaceTB/SmolLM2-135M-Instruct"),
        (["TINY", "--drafter", "./missing"], "Cannot find './missing'"),
        (["TINY", "--max-model-len", "9999"], "limit of 512"),
        (["TINY", "--drafter", "none", "--num-speculative-tokens", "3"], "needs a drafter"),
        (["TINY", "--drafter-in-process"], "needs a neural drafter"),
        (["TINY", "--draft-sample-method", "probabilistic"], "needs a neural drafter"),
        (["--drafter-in-process", "--draft-timeout-ms", "9"], "in a process of its own"),
        (["TINY", "--num-speculative-tokens", "17"], "between 1 and 16"),
    ],
    ids=str,
)
def test_a_bad_start_is_explained(tiny_model, monkeypatch, arguments, named):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [tiny_model if argument == "TINY" else argument for argument in arguments]
    assert_refused(run_cli("serve", "--port", 0, *arguments), named)
