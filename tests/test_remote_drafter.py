"""The verifier's client and the drafter's service, over both real transports in one process."""

import random
from dataclasses import replace

import pytest

from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import DrafterService, serving
from paradraft.generation import Request
from paradraft.rpc.shortcut import Shortcut
from paradraft.sampling import Sampling
from paradraft.speculation.remote import RemoteDrafter
from support.models import generate, make_backend, make_engine, random_tokens
from support.processes import wait_until

# At a high temperature the shared noise decides, so even a random drafter is often right.
REQUESTS = [
    Request(
        prompt=random_tokens(random.Random(seed), 10 + 30 * seed),
        max_tokens=60,
        sampling=Sampling(temperature=20.0, seed=seed),
        ignore_eos=True,
    )
    for seed in range(3)
]


@pytest.fixture(params=["grpc", "shortcut"])
def linked(request, tiny_model, tiny_drafter, monkeypatch):
    """An engine, its client, and the drafter at the other end."""
    local = LocalDrafter(str(tiny_drafter), str(tiny_model), make_backend())
    engine = make_engine(tiny_model)
    other_way = "_draft_by_shortcut" if request.param == "grpc" else "Draft"
    monkeypatch.setattr(DrafterService, other_way, lambda *_: 1 / 0)
    with serving(local, "127.0.0.1", 0) as address:
        remote = RemoteDrafter(
            address,
            model="tiny",
            fingerprint=engine.model.fingerprint,
            layers=range(5),
            round_seconds=20,
            transport="auto" if request.param == "shortcut" else "grpc",
        )
        remote.connect()
        engine.speculate(remote, use_lookup=False, fixed_length=4)
        yield engine, remote, local
        remote.close()


def test_the_hop_changes_no_draft_and_takes_one_round_a_step(linked, tiny_model, tiny_drafter):
    engine, _, local = linked
    num_blocks, draft, batch_sizes = local.cache.num_free, local.draft, []
    local.draft = lambda requests: batch_sizes.append(len(requests)) or draft(requests)
    direct = make_engine(tiny_model)
    in_process = LocalDrafter(str(tiny_drafter), str(tiny_model), make_backend())
    direct.speculate(in_process, use_lookup=False, fixed_length=4)

    assert generate(engine, REQUESTS) == generate(direct, REQUESTS)
    assert engine.stats == direct.stats
    assert engine.stats.accepted_by_source["model"] > 20
    assert batch_sizes[0] == len(REQUESTS)
    assert len(batch_sizes) < 60
    wait_until(lambda: local.cache.num_free == num_blocks)


def test_only_unseeded_requests_are_rejection_sampled_across_the_hop(linked, tiny_model):
    engine, remote, _ = linked
    engine.speculate(remote, use_lookup=False, fixed_length=4, is_probabilistic=True)
    plain = generate(make_engine(tiny_model), REQUESTS)
    assert generate(engine, REQUESTS) == plain
    random.seed(0)
    before = engine.stats.accepted_by_source["model"]
    assert generate(engine, [replace(one, is_seeded=False) for one in REQUESTS], 3) != plain
    assert engine.stats.accepted_by_source["model"] - before > 15


def test_a_drafter_that_forgot_everything_is_sent_the_context_again(linked):
    engine, remote, local = linked
    engine.add(0, replace(REQUESTS[1], prompt=REQUESTS[1].prompt[:25]))
    engine.step(lambda _: None)
    local.begin_epoch()
    engine.step(lambda _: None)
    assert remote.num_misses == 1

    wait_until(lambda: remote.is_available)
    extend, starts = local.extend, []
    local.extend = lambda contexts: starts.append(contexts[0].start) or extend(contexts)
    engine.step(lambda _: None)
    assert starts == [0]


def test_rounds_go_by_grpc_where_the_shortcut_does_not_reach(tiny_model, tiny_drafter, monkeypatch):
    monkeypatch.setattr("paradraft.speculation.route.Shortcut", lambda _: Shortcut("elsewhere"))
    local = LocalDrafter(str(tiny_drafter), str(tiny_model), make_backend())
    engine = make_engine(tiny_model)
    with serving(local, "127.0.0.1", 0) as address:
        remote = RemoteDrafter(
            address,
            model="",
            fingerprint=engine.model.fingerprint,
            layers=range(5),
            round_seconds=20,
        )
        remote.connect()
        engine.speculate(remote, use_lookup=False, fixed_length=4)
        generate(engine, REQUESTS)
        remote.close()
    assert engine.stats.accepted_by_source["model"] > 20


def test_a_block_beyond_the_limit_is_cut_to_it(linked):
    _, remote, local = linked
    local.spec = replace(local.spec, block_size=10**9)
    remote.connect()
    assert remote.spec.block_size == 16


def test_a_drafter_that_answers_the_wrong_batch_is_dropped(linked, tiny_model):
    engine, remote, local = linked
    local.draft = lambda requests: []
    assert generate(engine, REQUESTS) == generate(make_engine(tiny_model), REQUESTS)
    assert remote.num_misses > 0
    assert engine.stats.drafts == 0
