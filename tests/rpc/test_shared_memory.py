"""`--transport ipc`, where a shared file stands in for CUDA IPC, and prompts beside the step."""

import logging
import random
import threading
from contextlib import closing, contextmanager

import pytest

from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.rpc import drafter_pb2
from paradraft.rpc.shared_memory import SharedMemory
from paradraft.speculation.remote import client, transport
from paradraft.speculation.sources import context_sync
from support.models import add, generate, make_backend, make_engine, random_tokens, source_of
from support.processes import running, wait_until

# At a high temperature the shared noise decides, so even a random drafter is often right.
REQUESTS = [
    Request(
        prompt=random_tokens(random.Random(n), 50),
        max_tokens=60,
        ignore_eos=True,
        sampling=Sampling(20.0, seed=n),
    )
    for n in range(2)
]


@contextmanager
def connected(model, address, way="ipc"):
    engine, fingerprint = make_engine(model), source_of(model).fingerprint
    drafter = client.RemoteDrafter(
        address, model="", fingerprint=fingerprint, layers=range(5), round_seconds=20, transport=way
    )
    with closing(drafter):
        drafter.connect()
        engine.driver.install(drafter, use_lookup=False, fixed_length=4)
        yield engine, drafter


@pytest.fixture
def local(tiny_model, tiny_drafter):
    drafter = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend())
    with serving(drafter, "127.0.0.1", 0) as address:
        yield drafter, address


def test_another_process_gets_the_states_with_no_copy_in_a_call(
    tiny_model, tiny_drafter, monkeypatch
):
    with running("drafter", tiny_model, "--drafter", tiny_drafter, "--port=0") as process:
        with connected(tiny_model, process.address, "grpc") as (engine, _):
            expected = generate(engine, REQUESTS[:1]), engine.stats.accepted_by_source["model"]
        monkeypatch.setattr(transport, "encode_tensor", lambda _: 1 / 0)
        with connected(tiny_model, process.address) as (engine, drafter):
            for epoch in (1, 2):
                assert generate(engine, REQUESTS[:1], epoch) == expected[0]
                assert engine.stats.accepted_by_source["model"] == epoch * expected[1] > 10
                drafter.connect()


def test_memory_that_cannot_be_opened_leaves_the_socket(tiny_model, local, monkeypatch, caplog):
    def of_another_container(*arguments):
        memory, handle = create(*arguments)
        handle.name = "another"
        return memory, handle

    create = SharedMemory.create
    monkeypatch.setattr(SharedMemory, "create", of_another_container)
    with caplog.at_level(logging.WARNING), connected(tiny_model, local[1]) as (engine, drafter):
        monkeypatch.setattr(drafter._stub, "Draft", None)
        generate(engine, REQUESTS)
        assert (drafter.way, drafter.num_misses) == ("grpc", 0)
    assert "through the host, since memory cannot be shared" in caplog.text
    assert engine.stats.accepted_by_source["model"] > 20


def test_a_handle_from_the_network_is_not_opened(tiny_model, local, monkeypatch):
    monkeypatch.setattr(SharedMemory, "open", lambda *handle: opened.append(handle))
    opened = []
    with connected(tiny_model, local[1], "grpc") as (_, drafter):
        handle = drafter_pb2.SharedMemory(num_bytes=9, path="/proc/self/fd/0")
        request = drafter_pb2.DraftRequest(epoch=drafter.spec.epoch, shared_memory=handle)
        assert not drafter._stub.Draft(request, 20, drafter._metadata).drafts
    assert not opened


def test_a_step_does_not_wait_for_the_states_of_anothers_prompt(tiny_model, local):
    (worker, address), may_read, outputs = local, threading.Event(), []
    with connected(tiny_model, address) as (engine, drafter):
        add(engine, 0, REQUESTS[0])
        engine.step(outputs.extend)
        extend = worker.extend
        worker.extend = lambda contexts: may_read.wait(10) and extend(contexts)
        add(engine, 1, REQUESTS[1])
        engine.step(outputs.extend)
        first, second = engine.scheduler.running
        assert (len(first.draft.tokens), len(second.draft.tokens)) == (4, 0)
        assert not drafter._extension.done()
        may_read.set()
        engine.step(outputs.extend)
        assert (len(first.draft.tokens), len(second.draft.tokens)) == (4, 4)
        while engine.num_unfinished:
            engine.step(outputs.extend)
        wait_until(lambda: not worker.cache._held)
    texts = [[t for one in outputs if one.sequence_id == n for t in one.tokens] for n in range(2)]
    assert (texts, drafter.num_misses) == (generate(make_engine(tiny_model), REQUESTS), 0)


def test_a_lone_sequence_drafts_at_once_however_long_its_prompt(tiny_model, local, monkeypatch):
    monkeypatch.setattr(context_sync, "MAX_DIRECT_BYTES", 500)  # two rows
    with connected(tiny_model, local[1]) as (engine, _):
        add(engine, 0, REQUESTS[0])
        engine.step(list)
        assert len(engine.scheduler.running[0].draft.tokens) == 4
