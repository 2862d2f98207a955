"""`paradraft serve` as a whole: starting, refusing to, and ending."""

import os
import re
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest

from paradraft.core.settings.engine import DEFAULT_MODEL, MIN_DEFAULT_CACHE_BYTES
from paradraft.drafter.local import LocalDrafter
from paradraft.models import open_model
from paradraft.models.hub import BUNDLED
from paradraft.runtime.default_drafter import default_drafter
from support.models import make_backend, save_changed
from support.processes import ADMIN_KEY, PARADRAFT, has_ended, parse, run_cli, serving, wait_until


@pytest.fixture
def new_server(smollm):
    with serving(stderr=subprocess.PIPE) as server:
        yield server


def test_the_default_server_is_closed_and_within_3_gb_and_ends_with_its_gateway(smollm):
    with serving(ray=True) as server:
        server.chat("Hello")
        assert server.accepted() > 0
        assert server.admin("workers").status_code == 404
        assert server.admin("drafter", source="none").status_code == 404
        family = [server.process, *server.process.children(recursive=True)]
        drafter = LocalDrafter(BUNDLED, open_model(DEFAULT_MODEL), backend := make_backend())
        caches_when_full = 1.1 * MIN_DEFAULT_CACHE_BYTES  # a tenth for tapped states
        caches_when_full += (
            drafter.cache.num_free * backend.unit_bytes(drafter.config.decoder).blocks
        )
        assert sum(process.memory_full_info().pss for process in family) + caches_when_full < 3e9
        assert not any("libtorch" in region.path for region in server.process.memory_maps())
        (folder,) = {*re.findall(r"/tmp/paradraft-\w+", str([one.cmdline() for one in family]))}
        assert stat.S_IMODE(Path(folder).stat().st_mode) == 0o700
        helpers = "monitor|dashboard.py|ray::.*Agent"
        assert not [one for one in family if re.search(helpers, " ".join(one.cmdline()[:3]))]
        listening = [c for one in family for c in one.net_connections() if c.status == "LISTEN"]
        assert {one.laddr.ip.removeprefix("::ffff:") for one in listening} == {"127.0.0.1"}
        server.process.kill()
        wait_until(lambda: all(map(has_ended, family)) and not Path(folder).exists())


@pytest.mark.parametrize(
    ("stop", "ray"),
    [
        (signal.SIGINT, True),
        (signal.SIGTERM, True),
        (signal.SIGTERM, False),
        (signal.SIGKILL, False),
    ],
)
def test_a_signal_leaves_no_process_behind(tiny_model, tiny_drafter, stop, ray):
    options = {"start_new_session": True, "stderr": subprocess.PIPE, "ray": ray}
    with serving(tiny_model, "--drafter", tiny_drafter, **options) as server:
        server.chat("Hello")
        children = server.process.children(recursive=True)
        assert len(children) >= 2
        os.killpg(server.process.pid, stop)  # as a terminal does
        assert server.process.wait(30) == (-stop if stop == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_ended, children)))
        logged = server.process.stderr.read()
        assert "Traceback" not in logged
        assert re.search(r"(?s)Starting the workers.*verifier INFO Loading.*is ready", logged)


def test_stopping_while_the_workers_start_leaves_nothing(tiny_model, tiny_drafter):
    command = [*PARADRAFT, "serve", tiny_model, "--drafter", tiny_drafter, "--port=0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Starting the workers" in line)
        wait_until(lambda: "worker.py" in str([p.cmdline() for p in process.children(True)]))
        family = process.children(recursive=True)
        (folder,) = {*re.findall(r"/tmp/paradraft-\w+", str([one.cmdline() for one in family]))}
        process.terminate()
        assert process.wait(30) == 0
    wait_until(lambda: all(map(has_ended, family)), seconds=5)
    assert not Path(folder).exists()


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


def test_a_stream_waits_for_its_only_verifier_to_restart(smollm):
    with serving("--drafter", "none") as server:
        settings = {"max_tokens": 80, "extra": {"ignore_eos": True}}
        expected = server.answer("Hello", **settings)
        assert server.metric("vllm:spec_decode_num_drafts_total") == 0
        assert server.metric("paradraft:speculation_off", reason="no_drafter") == 1
        victim, stream = server.worker("verifier"), server.chat("Hello", stream=True, **settings)
        victim.kill()
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        assert server.http.get("/ready").status_code == 503
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected


def test_swaps_free_the_drafters_that_they_replace(smollm):
    def swap_and_measure(count):
        for _ in range(count):
            assert server.admin("drafter", source="bundled").is_success
            server.chat("Hello", max_tokens=4)
        return server.worker("drafter").memory_info().rss

    with serving("--admin-key", ADMIN_KEY) as server:
        before = swap_and_measure(4)
        assert swap_and_measure(24) - before < 100e6  # each has 10 million weights


def test_lookup_alone_drafts_and_flags_are_honoured(server, smollm):
    flags = ["--num-speculative-tokens", 6, "--max-model-len", 200, "--api-key", "key"]
    question = "Repeat this three times: The quick brown fox jumps over the lazy dog."
    with serving(smollm, "--drafter=lookup", *flags) as beside:
        assert len(beside.process.children()) == 1
        assert beside.answer(question) == server.answer(question)
        assert beside.accepted("lookup") > beside.accepted("model") == 0
        assert beside.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5")
        lowered = beside.chat(question, max_tokens=32000, extra={"ignore_eos": True})
        assert (lowered.usage.total_tokens, lowered.choices[0].finish_reason) == (200, "length")
        with pytest.raises(openai.BadRequestError, match="200 tokens"):
            beside.chat(question * 30)
        assert beside.http.get("/v1/models").status_code == 401
        with pytest.raises(openai.AuthenticationError):
            beside.client.with_options(api_key="wrong").models.list()


def test_only_the_default_model_and_its_copies_get_the_bundled_drafter(
    smollm, tiny_model, tmp_path
):
    tuned = save_changed(tmp_path, smollm, lambda t: t["model.layers.29.mlp.up_proj.weight"].neg_())
    models = [DEFAULT_MODEL, smollm, tuned, tiny_model, "someone/else", tmp_path / "config.json"]
    chosen = [default_drafter(parse("serve", one)).source for one in models]
    assert chosen == 2 * [BUNDLED] + 4 * ["lookup"]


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
        wait_until(lambda: server.accepted() > 200, seconds=120)  # it learns what one user gains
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
        (["TINY", "--drafter", DEFAULT_MODEL], "vocabularies differ"),
        (["TINY", "--drafter", "self", "--learn", "learned"], "cannot train self"),
        (["TINY", "--drafter", "self", "--quantization", "q4_0"], "no smaller"),
        (["TINY", "--max-model-len", "9999"], "limit of 512"),
        (["TINY", "--drafter", "none", "--num-speculative-tokens", "3"], "needs a drafter"),
        (["TINY", "--drafter-in-process"], "needs a neural drafter"),
        (["TINY", "--draft-sample-method", "probabilistic"], "needs a neural drafter"),
        (["--drafter-in-process", "--draft-timeout-ms", "9"], "in a process of its own"),
        (["TINY", "--num-speculative-tokens", "17"], "between 1 and 16"),
        (["TINY", "--tool-call-parser", "hermez"], "Did you mean hermes?"),
        (["TINY", "--api-key", "k", "--admin-key", "k"], "must differ"),
    ],
    ids=str,
)
def test_a_bad_start_is_explained(tiny_model, monkeypatch, arguments, named):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [tiny_model if argument == "TINY" else argument for argument in arguments]
    assert_refused(run_cli("serve", "--port", 0, "--no-ray", *arguments), named)


@pytest.mark.parametrize(
    ("flag", "named"), [("--drafter=bundled", "does not fit"), ("--device=cuda:63", "need 64 GPUs")]
)
def test_a_bad_start_under_ray_is_explained(tiny_model, flag, named):
    assert_refused(run_cli("serve", tiny_model, "--port", 0, flag), named)
