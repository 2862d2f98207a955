"""`--transport nccl` between real processes, where it is gloo. A failing peer costs only speed."""

import logging
import random
import signal
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.rpc.tensor_link import why_no_link
from paradraft.speculation.remote import client, transport
from support.models import generate, make_engine, random_tokens, source_of
from support.processes import running, wait_until

# At a high temperature the shared noise decides, so even a random drafter is often right.
REQUESTS = [
    Request(
        prompt=random_tokens(random.Random(n), 50), max_tokens=60, sampling=Sampling(20.0, seed=n)
    )
    for n in range(2)
]
# A drafter that signals itself when the states of its sixth call are on their way.
FAILING = """
import itertools, os
from paradraft.cli.main import main
from paradraft.rpc.tensor_link import TensorLink
move, count = TensorLink._move, itertools.count()
def fail_once(*arguments):
    if next(count) == 6:
        os.kill(os.getpid(), %d)
    move(*arguments)
TensorLink._move = fail_once
main()
"""


@pytest.fixture
def linked(tiny_model, tiny_drafter):
    @contextmanager
    def start(signal_number=0, round_seconds=2):
        flags = [tiny_model, "--drafter", tiny_drafter, "--port=0", "--threads=1"]
        engine, program = make_engine(tiny_model), [sys.executable, "-c", FAILING % signal_number]
        with running("drafter", *flags, program=program) as process:
            drafter = client.RemoteDrafter(
                process.address,
                model="tiny",
                fingerprint=source_of(tiny_model).fingerprint,
                layers=range(5),
                round_seconds=round_seconds,
                transport="nccl",
            )
            with closing(drafter):
                drafter.connect()
                engine.driver.install(drafter, use_lookup=False, fixed_length=4)
                yield engine, drafter, process

    return start


def test_states_go_by_the_link_or_say_why_not_and_give_the_same_drafts(linked, monkeypatch, caplog):
    with linked(round_seconds=20) as (engine, drafter, process):
        with monkeypatch.context() as patch:
            patch.setattr(transport, "encode_tensor", lambda _: 1 / 0)
            by_link = generate(engine, REQUESTS), engine.stats.accepted_by_source["model"]
        listening = [one for one in process.net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip.removeprefix("::ffff:") for one in listening} == {"127.0.0.1"}

        drafter._route.device_id = "the UUID of a GPU"
        drafter._route.close()
        with caplog.at_level(logging.WARNING):
            drafter.connect()
        assert "go through the host, since only one" in caplog.text
        assert generate(engine, REQUESTS, 2) == by_link[0]
        assert engine.stats.accepted_by_source["model"] == 2 * by_link[1] > 20


def test_a_missed_deadline_keeps_a_link_whose_transfer_finished(linked, monkeypatch, caplog):
    def too_late(self, *arguments):
        exchange(self, *arguments)
        monkeypatch.undo()
        raise TimeoutError

    exchange = transport.DrafterTransport.exchange
    with caplog.at_level(logging.INFO), linked(round_seconds=20) as (engine, drafter, _):
        monkeypatch.setattr(transport.DrafterTransport, "exchange", too_late)
        generate(engine, REQUESTS)
        wait_until(lambda: drafter.is_available)
        before = engine.stats.accepted_by_source["model"]
        generate(engine, REQUESTS, 2)
        assert engine.stats.accepted_by_source["model"] > before + 10
        assert (drafter.num_misses, drafter.way) == (1, "nccl")
    assert caplog.text.count("Hidden states go by gloo") == 1


def test_two_workers_on_one_gpu_get_no_link():
    assert "share a GPU" in why_no_link("GPU-1", "GPU-1")
    assert why_no_link("GPU-1", "GPU-2") == why_no_link("cpu", "cpu") == ""


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_peer_that_fails_in_mid_transfer_does_not_block_the_verifier(linked, tiny_model, fate):
    plain = generate(make_engine(tiny_model), REQUESTS)
    with linked(fate) as (engine, drafter, process):
        assert generate(engine, REQUESTS) == plain
        assert process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
        assert (drafter.num_misses, drafter.is_available) == (1, False)
        if fate == signal.SIGSTOP:
            process.resume()
            wait_until(lambda: drafter.is_available)
            before = engine.stats.accepted_by_source["model"]
            assert generate(engine, REQUESTS, 2) == plain
            assert engine.stats.accepted_by_source["model"] > before + 10
