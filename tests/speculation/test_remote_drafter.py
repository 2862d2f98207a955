"""The verifier's client and the drafter's service, over both real transports in one process."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import OverloadedError, UserError
from paradraft.core.generation import LARGEST_USUAL_BATCH, Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import DrafterService, serving
from paradraft.kernels.cpu.resources import map_huge_pages
from paradraft.rpc.local_channel import LocalChannel
from paradraft.speculation.control.controller import MIN_GIVE_UP_BELOW
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.speculation.remote.manager import DrafterManager
from support.models import (
    generate,
    make_backend,
    make_engine,
    random_tokens,
    save_fine_tune,
    source_of,
)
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
    local = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend())
    engine = make_engine(tiny_model)
    other_way = "_draft_by_shortcut" if request.param == "grpc" else "Draft"
    monkeypatch.setattr(DrafterService, other_way, lambda *_: 1 / 0)
    with serving(local, "127.0.0.1", 0) as address:
        remote = RemoteDrafter(
            address,
            model="tiny",
            fingerprint=source_of(tiny_model).fingerprint,
            layers=range(5),
            round_seconds=20,
            transport="auto" if request.param == "shortcut" else "grpc",
        )
        remote.connect()
        engine.driver.install(remote, use_lookup=False, fixed_length=4)
        yield engine, remote, local
        remote.close()


def test_the_hop_changes_no_draft_and_takes_one_round_a_step(linked, tiny_model, tiny_drafter):
    engine, _, local = linked
    num_blocks, draft, batch_sizes = local.cache.num_free, local.draft, []
    local.draft = lambda requests: batch_sizes.append(len(requests)) or draft(requests)
    direct = make_engine(tiny_model)
    in_process = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend())
    direct.driver.install(in_process, use_lookup=False, fixed_length=4)

    assert generate(engine, REQUESTS) == generate(direct, REQUESTS)
    assert engine.stats == direct.stats
    assert engine.stats.accepted_by_source["model"] > 20
    assert batch_sizes[0] == len(REQUESTS)
    assert len(batch_sizes) < 60
    wait_until(lambda: local.cache.num_free == num_blocks)


def test_a_drafter_may_give_up_only_where_the_length_is_not_fixed(linked):
    engine, remote, local = linked
    draft, limits = local.draft, set()
    local.draft = lambda asked: limits.update(one.give_up_below for one in asked) or draft(asked)
    generate(engine, REQUESTS[:1])
    assert limits == {0}
    engine.driver.install(remote, use_lookup=False, fixed_length=None)
    generate(engine, REQUESTS[:1], first_id=1)
    assert max(limits) >= MIN_GIVE_UP_BELOW


def test_only_unseeded_requests_are_rejection_sampled_across_the_hop(linked, tiny_model):
    engine, remote, _ = linked
    engine.driver.install(remote, use_lookup=False, fixed_length=4, is_probabilistic=True)
    plain = generate(make_engine(tiny_model), REQUESTS)
    assert generate(engine, REQUESTS) == plain
    random.seed(0)
    before = engine.stats.accepted_by_source["model"]
    assert generate(engine, [replace(one, is_seeded=False) for one in REQUESTS], 3) != plain
    assert engine.stats.accepted_by_source["model"] - before > 15


def test_a_drafter_that_forgot_everything_is_sent_the_context_again(linked):
    engine, remote, local = linked
    engine.add(0, replace(REQUESTS[1], prompt=REQUESTS[1].prompt[:32]))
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
    monkeypatch.setattr(
        "paradraft.speculation.remote.transport.LocalChannel", lambda _: LocalChannel("elsewhere")
    )
    local = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend())
    engine = make_engine(tiny_model)
    with serving(local, "127.0.0.1", 0) as address:
        remote = RemoteDrafter(
            address,
            model="",
            fingerprint=source_of(tiny_model).fingerprint,
            layers=range(5),
            round_seconds=20,
        )
        remote.connect()
        engine.driver.install(remote, use_lookup=False, fixed_length=4)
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


@pytest.fixture
def manager(tiny_model, tiny_drafter):
    """Of an engine whose drafter is being accepted, and a check that it still is."""

    def install(drafter, use_lookup):
        engine.driver.install(drafter, use_lookup=False, fixed_length=4)

    def check_still_drafting():
        before = engine.stats.accepted_by_source["model"]
        generate(engine, REQUESTS)
        assert engine.stats.accepted_by_source["model"] > before + 20

    engine = make_engine(tiny_model)
    local = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend())
    fingerprint = source_of(tiny_model).fingerprint
    dial = partial(
        RemoteDrafter, model="tiny", fingerprint=fingerprint, layers=range(5), round_seconds=20
    )
    with (
        serving(local, "127.0.0.1", 0) as address,
        closing(DrafterManager(dial, install, address, lookup=False)) as manager,
    ):
        yield manager, check_still_drafting


def test_a_swap_to_a_worker_of_a_fine_tune_leaves_the_old_drafter(
    manager, tiny_model, tiny_drafter, tmp_path
):
    manager, check_still_drafting = manager
    other = LocalDrafter(
        str(tiny_drafter), source_of(save_fine_tune(tmp_path, tiny_model)), make_backend()
    )
    with serving(other, "127.0.0.1", 0) as address, pytest.raises(UserError, match="another model"):
        manager.switch(DrafterChoice(str(tiny_drafter), 1, address), lambda change: change())
    check_still_drafting()


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: map_huge_pages(2**60)]
)
def test_a_lack_of_memory_is_no_fault_of_the_drafter(manager, tiny_drafter, monkeypatch, allocate):
    manager, check_still_drafting = manager
    monkeypatch.setattr("paradraft.drafter.worker.load_drafter", lambda *_: allocate())
    with pytest.raises(OverloadedError, match="finds no memory"):
        manager.switch(DrafterChoice(str(tiny_drafter), 1), lambda change: change())
    check_still_drafting()


def test_a_warm_up_meets_the_largest_batch_and_leaves_nothing(tiny_model, tiny_drafter):
    local, sizes = LocalDrafter(str(tiny_drafter), source_of(tiny_model), make_backend("torch")), []
    num_free, draft = local.cache.num_free, local.network.draft
    local.network.draft = lambda rows, *more: sizes.append(len(rows.spans)) or draft(rows, *more)
    local._warm_up()
    local.begin_epoch()
    assert (set(sizes), local.cache.num_free) == ({1, LARGEST_USUAL_BATCH}, num_free)
