"""Two replicas as Ray actors, whose workers are killed, frozen and swapped under live streams."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from paradraft.bench.events import read_events
from support.drafters import save_random_drafter
from support.models import save_tiny_model
from support.processes import ADMIN_KEY, TEXT, has_ended, num_accepted, serving, wait_until

PROMPT = "a private remark"
LONG = {"prompt": PROMPT, "max_tokens": 1200, "ignore_eos": True, "temperature": 1, "seed": 1}
LONG |= {"stream": True, "return_token_ids": True, "logit_bias": {"5": 12, "6": 12}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and two drafters that can each draft only one token."""
    folder = tmp_path_factory.mktemp("replicas")
    model = save_tiny_model(folder / "model", "qwen3", max_position_embeddings=2048)
    save_random_drafter(folder / "5", model, "dflash", [5])
    save_random_drafter(folder / "6", model, "eagle3", [6])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--drafter", folder / "5", "--replicas=2", "--admin-key", ADMIN_KEY, "--no-lookup"]
    flags += [
        "--num-speculative-tokens=2",
        "--draft-timeout-ms=2000",
        "--max-concurrent-requests=3",
    ]
    env = os.environ | {"PARADRAFT_LOG_FORMAT": "json"}
    with (
        (folder / "log").open("w") as log,
        serving(folder / "model", *flags, ray=True, env=env, stderr=log) as server,
    ):
        wait_until(lambda: len(server.ready_workers("verifier")) == 2)
        server.text = stream_while(server, lambda: None)
        yield server


def stream_while(server, disturb):
    tokens = []
    with server.http.stream("POST", TEXT, json=LONG) as response:
        for event in read_events(response.iter_bytes()):
            if not tokens:
                disturb()
            tokens += event["choices"][0]["token_ids"]
    return tokens


def drafts_well(server, token):
    """Whether the first replica's drafter is the one for that token."""
    body = {"prompt": "a", "logit_bias": {token: 100}, "return_metrics": True}
    return num_accepted(server.post(TEXT, **body)) >= 8


def wait_for_recovery(server):
    wait_until(lambda: [w["state"] for w in server.admin("workers").json()] == 4 * ["ready"], 120)


def test_the_workers_are_actors_on_loopback_and_only_the_admin_sees_them(server):
    listed = server.admin("workers").json()
    assert [(w["replica"], w["role"]) for w in listed] == [
        (replica, role) for replica in (0, 1) for role in ("drafter", "verifier")
    ]
    assert all("ray::Verifier" in one.cmdline()[0] for one in server.ready_workers("verifier"))
    family = [server.process, *server.process.children(recursive=True)]
    ends = [
        end for one in family for c in one.net_connections() for end in (c.laddr, c.raddr) if end
    ]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}
    for headers in ({}, {"authorization": "Bearer wrong"}):
        assert server.http.get("/admin/workers", headers=headers).status_code == 401
        assert server.http.post("/admin/drafter", headers=headers).status_code == 401


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_outlives_its_verifier_which_is_replaced(server, fate):
    victim = server.ready_workers("verifier")[0]
    counters = ("paradraft:resumed_streams_total", "paradraft:worker_restarts_total")
    before = list(map(server.metric, counters))
    assert stream_while(server, lambda: victim.send_signal(fate)) == server.text
    assert server.http.get("/ready").status_code == 200
    wait_until(lambda: has_ended(victim), 60)
    wait_for_recovery(server)
    assert list(map(server.metric, counters)) == [count + 1 for count in before]
    assert drafts_well(server, 5)


def test_a_corrupt_or_unfit_drafter_is_refused_and_the_old_one_goes_on(server, folder, tmp_path):
    for name in ("cut", "nan"):
        shutil.copytree(folder / "6", tmp_path / name)
    os.truncate(tmp_path / "cut/model.safetensors", 5000)
    tensors = load_file(folder / "6/model.safetensors")
    tensors["fc.weight"][3, 3] = float("nan")
    save_file(tensors, tmp_path / "nan/model.safetensors")
    for source, cause in [
        (tmp_path / "cut", "model.safetensors"),
        (tmp_path / "nan", "has a NaN"),
        (tmp_path / "missing", "Cannot find"),
        ("bundled", "does not fit"),
        ("", "source"),
    ]:
        response = server.admin("drafter", source=str(source))
        assert (response.status_code, cause in response.text) == (400, True), response.text
    assert server.admin("drafter").json()["version"] == 0
    assert drafts_well(server, 5)


def test_a_swap_reaches_live_streams_and_restarted_workers(server, folder):
    def swap(source):
        reply = server.admin("drafter", source=str(source)).json()
        assert [replica["source"] for replica in reply["replicas"]] == 2 * [str(source)], reply

    misses = server.metric("paradraft:drafter_misses_total")
    assert stream_while(server, lambda: swap(folder / "6")) == server.text
    assert (drafts_well(server, 5), drafts_well(server, 6)) == (False, True)
    assert server.metric("paradraft:drafter_misses_total") == misses

    victim = server.ready_workers("drafter")[0]
    assert stream_while(server, victim.kill) == server.text
    wait_until(lambda: drafts_well(server, 6), 120)
    assert server.admin("drafter").json()["replicas"][0]["version"] == 1

    drafters = server.ready_workers("drafter")
    assert stream_while(server, lambda: swap("none")) == server.text
    wait_until(lambda: all(map(has_ended, drafters)))
    assert not drafts_well(server, 6)
    swap(folder / "5")
    assert drafts_well(server, 5)
    assert server.metric("paradraft:draft_round_seconds_count") > 0


def test_a_drafter_that_cannot_restart_is_replaced_by_a_swap(server, folder, tmp_path):
    shutil.copytree(folder / "6", tmp_path / "6")
    assert server.admin("drafter", source=str(tmp_path / "6")).is_success
    shutil.rmtree(tmp_path / "6")
    server.ready_workers("drafter")[0].kill()
    wait_until(lambda: "did not restart" in (folder / "log").read_text(), 60)
    assert server.admin("drafter", source=str(folder / "5")).is_success
    wait_for_recovery(server)
    assert drafts_well(server, 5)


def test_excess_requests_are_refused(server):
    def ask_for_too_much():
        refusal = server.http.post(TEXT, json={"prompt": "a", "n": 3})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")

    assert stream_while(server, ask_for_too_much) == server.text
    assert server.metric("paradraft:failed_requests_total", reason="overloaded") == 1
    assert server.http.post(TEXT, json={"prompt": "a", "n": 4}).status_code == 400


def test_sigterm_drains_and_the_log_has_ids_but_no_secrets(server, folder):
    def stop():
        verifier.suspend()  # so that the stream is surely still open
        server.process.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").status_code == 200
        assert server.http.post(TEXT, json={"prompt": "a"}).json()["error"]["code"] == "draining"
        verifier.resume()

    refused = server.http.post(TEXT, json={"prompt": "a", "temperature": PROMPT})
    family, verifier = server.process.children(recursive=True), server.ready_workers("verifier")[0]
    assert stream_while(server, stop) == server.text
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(has_ended, family)))

    log = (folder / "log").read_text()
    lines = list(map(json.loads, log.splitlines()))
    statuses = {line["request_id"]: line["status"] for line in lines if "status" in line}
    assert statuses[refused.headers["x-request-id"]] == 400
    assert {statuses[line["request_id"]] for line in lines if "Resuming" in line["message"]} == {
        200
    }
    assert {line["service"] for line in lines} == {"serve", "verifier", "drafter"}
    assert PROMPT not in log
    assert ADMIN_KEY not in log
