"""Making a candidate from recorded requests, and the evidence for and against promoting it."""

import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from paradraft.cluster.layout import Layout
from paradraft.core.generation import Request
from paradraft.core.settings.services import ServeSettings
from paradraft.drafter.checkpoint import HEAD, read_checkpoint
from paradraft.drafter.local import LocalDrafter
from paradraft.gateway.promotion.acceptance import Counts, History, Meter, Probation
from paradraft.learning.folder import Folder
from paradraft.learning.ledger import Ledger
from paradraft.learning.recorder import TrafficRecorder, prepare_recording
from paradraft.learning.records import read_record
from paradraft.learning.store import Limits
from paradraft.rpc.verifier_pb2 import GetStatsResponse
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network
from paradraft.training.online import candidate
from paradraft.training.online.attempt import Attempt
from paradraft.training.online.curriculum import Curriculum
from paradraft.training.online.scoring import Replay, is_clearly_better, replay
from paradraft.training.online.selection import select
from paradraft.training.online.vocabulary import adapt_vocabulary
from support.drafters import ALGORITHMS, random_network, save_random_drafter
from support.learning import SOME_EVIDENCE, made_up_record, save_learnable_model
from support.models import (
    generate,
    load_reference,
    make_backend,
    make_engine,
    random_tokens,
    source_of,
)
from support.processes import wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_learnable_model(tmp_path_factory.mktemp("learnable")))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    settings = prepare_recording(
        Folder.prepare(tmp_path_factory.mktemp("learned")), source_of(model), Limits()
    )
    engine, rng = make_engine(Path(model)), random.Random(0)
    prompts = [[*random_tokens(rng, 2), *b"Count:"] for _ in range(160)]
    with closing(TrafficRecorder(settings)) as engine.driver.recorder:
        generate(engine, [Request(prompt=one, max_tokens=30, ignore_eos=True) for one in prompts])
        wait_until(lambda: engine.driver.recorder.stats.requests == 160)
    return Folder(settings.folder)


@pytest.fixture
def store(tmp_path):
    return Folder.prepare(tmp_path).store


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_learns_from_nothing_and_goes_on(model, folder, tmp_path, algorithm):
    attempt = Attempt(
        model=model, folder=str(folder.path), algorithm=algorithm, device="cpu", threads=1
    )
    first = candidate.make_candidate(attempt)
    assert (first.is_better, first.evidence.algorithm) == (True, algorithm), first
    source = str(shutil.move(folder.candidate, tmp_path / "first"))
    second = candidate.make_candidate(replace(attempt, source=source, algorithm="eagle3"))
    assert (second.evidence.before, second.evidence.algorithm) == (first.evidence.after, algorithm)
    assert second.evidence.after.accepted_length > first.evidence.after.accepted_length > 1.1

    # Its score is what the engine then gets.
    drafter = LocalDrafter(str(folder.candidate), source_of(model), make_backend())
    entries = select(folder.store).held_out
    records = [read_record(folder.store.path_of(entry)) for entry in entries]
    num_rounds = sum(replay(drafter, record).num_rounds for record in records)
    engine, num_steps = make_engine(Path(model)), 0
    engine.driver.install(drafter, use_lookup=False, fixed_length=4)
    for number, record in enumerate(records):
        engine.add(
            number, Request(prompt=record.tokens[:8].tolist(), max_tokens=30, ignore_eos=True)
        )
        while engine.num_unfinished:
            engine.step(list)
            num_steps += 1
    assert num_steps - len(records) == num_rounds
    assert second.evidence.after.accepted_length == 29 * len(records) / num_rounds


def test_new_words_enter_the_vocabulary_and_old_ones_keep_their_rows(tiny_model, tmp_path):
    source = save_random_drafter(tmp_path, tiny_model, "dspark", range(100, 164))
    old = read_checkpoint(str(source), source_of(tiny_model))
    answers = [Answer(0, 2, torch.tensor([200, 200, 230, 230, 110]))]
    new = adapt_vocabulary(old, source_of(tiny_model), answers)
    ids = new.token_ids.tolist()
    assert {*range(100, 164), 230} <= {*ids}
    assert 200 not in ids  # only in the prompt
    assert new.tensors[HEAD].float().equal(load_reference(tiny_model).lm_head.weight[ids])
    markov = "markov_head.markov_w2.weight"
    assert new.tensors[markov][ids.index(110)].equal(old.tensors[markov][10])

    with_own_head = replace(old, tensors=old.tensors | {HEAD: 2 * old.tensors[HEAD]})
    assert adapt_vocabulary(with_own_head, source_of(tiny_model), answers) is with_own_head


def test_a_prompt_is_taught_or_held_out_and_its_repeats_count_little(store):
    store.add([made_up_record(key, 200) for key in [*range(48), *[8, 9] * 10]], Limits())
    selection = select(store)
    taught, held_out = ([entry.prompt_key for entry in entries] for entries in selection[:2])
    assert sorted(held_out) == [0, 8, 16, 24, 32, 40]
    assert not {*taught} & {*held_out}
    assert taught.count(9) == 4
    assert selection.is_due(tried_until=0)
    assert not selection.is_due(tried_until=selection.taught[10].time)
    assert not selection._replace(held_out=selection.held_out[1:]).is_due(tried_until=0)


def test_batches_replay_older_and_general_answers_and_outlast_deleted_records(store, tiny_model):
    """A record's length tells where it came from."""
    older = [made_up_record(key, 10, age_hours=1) for key in range(1, 8)]
    recent = [made_up_record(key, 11) for key in range(9, 16)]
    general = [made_up_record(key, 12, "general") for key in range(20)]
    store.add([*older, *recent, *general, made_up_record(key=16, num_generated=13)], Limits())
    curriculum, network = (
        Curriculum(store, [1, 3, 4], older[-1][0].time),
        random_network(tiny_model),
    )

    def draw():
        return [rows - 4 for _ in range(50) for rows in curriculum.draw(network).rows_by_answer]

    drawn = draw()
    assert {*drawn} == {10, 11, 12}
    assert drawn.count(11) > drawn.count(10) > 25 < drawn.count(12) < 60
    for entry, _ in recent[:4]:
        store.path_of(entry).unlink()
    answers, cpu = [Answer(i, 5, torch.arange(9)) for i in range(34)], torch.device("cpu")
    rebuilt = build_network(
        network.config, source_of(tiny_model), answers, curriculum.read_states, cpu
    )
    assert rebuilt.frozen.feature_scales.allclose(torch.tensor(1.0))
    for entry, _ in recent[4:]:
        store.path_of(entry).write_bytes(b"damaged")
    assert {*draw()} == {10, 12}


@pytest.mark.parametrize(
    ("rounds", "is_better"),
    [
        ([45, 47, 44, 46, 48, 45], True),
        ([50] * 6, False),
        ([20, 51, 52, 50, 51, 52], False),  # by one lucky request
        ([49, 50, 49, 49, 50, 49], False),  # surely, but hardly
        ([55] * 6, False),
    ],
)
def test_only_a_clear_gain_is_promoted(rounds, is_better):
    current = [Replay(100, 50, 25)] * 6
    assert is_clearly_better([Replay(100, n, 25) for n in rounds], current) == is_better


@pytest.mark.parametrize(
    ("live_before", "guesses", "share", "has_fallen"),
    [
        (1000, 100, 0.0, False),
        (1000, 300, 0.2, True),
        (1000, 300, 0.45, False),
        (1000, 2000, 0.45, True),
        (1000, 2000, 0.55, False),
        (10, 2000, 0.45, False),  # the held-out figure stands in, and says less
        (10, 2000, 0.3, True),
    ],
)
def test_probation_ends_in_a_rollback_after_a_clear_fall(live_before, guesses, share, has_fallen):
    history = History()
    history.add(0, 1, Counts(guesses=5000, right_guesses=5000))
    history.add(1, 2, Counts(guesses=live_before, right_guesses=int(0.6 * live_before)))
    probation = Probation(history.latest(2), held_out_share_before=0.7)
    probation.add(Counts(guesses=guesses, right_guesses=int(share * guesses)))
    assert probation.has_fallen == has_fallen


def test_a_restart_or_a_swap_adds_nothing_to_live_acceptance():
    def stats(instance, version, guesses):
        return GetStatsResponse(instance=instance, drafter={"version": version}, guesses=guesses)

    meter = Meter()
    assert meter.read([stats(1, 0, 100), stats(2, 0, 100)]).guesses == 0
    assert meter.read([stats(1, 0, 110), stats(2, 0, 105)]).guesses == 15
    assert meter.read([stats(1, 1, 500), stats(3, 0, 500)]).guesses == 0


def test_a_version_is_from_nothing_unless_an_ancestor_was_trained_elsewhere():
    ledger = Ledger(started_with="lookup", serving="lookup")
    assert ledger.is_from_nothing
    for _ in range(12):
        ledger.promote(SOME_EVIDENCE, 0, 0)
        ledger.forget_old_versions()
    assert ledger.is_from_nothing
    ledger.choose("bundled")
    assert not ledger.is_from_nothing
    assert not ledger.promote(SOME_EVIDENCE, 0, 0).is_from_nothing
    ledger.restore(12)
    assert ledger.is_from_nothing


def test_old_versions_are_forgotten_and_a_rollback_then_finds_the_first_drafter():
    ledger = Ledger(started_with="bundled", serving="bundled")
    for _ in range(12):
        ledger.promote(SOME_EVIDENCE, 0, 0)
    ledger.restore(3)
    ledger.forget_old_versions()
    assert [version.number for version in ledger.versions] == [2, 3, *range(5, 13)]
    ledger.restore(6)
    assert [ledger.withdraw("rolled_back") or ledger.serving for _ in range(2)] == [5, "bundled"]


@pytest.mark.parametrize(
    ("flags", "is_dedicated", "gpus"),
    [
        ({}, False, (0, 0)),
        ({"learn_device": "cuda"}, True, (0, 1)),
        ({"device": "cuda"}, True, (1, 1)),
        ({"device": "cuda", "learn_device": "cuda:0"}, False, (1, 1)),
        ({"device": "cuda", "drafter_device": "cpu"}, False, (1, 1)),
        ({"engine": "vllm", "tensor_parallel_size": 2, "learn_device": "cuda:0"}, False, (2, 2)),
        ({"engine": "vllm", "tensor_parallel_size": 2, "learn_device": "cuda:2"}, True, (2, 3)),
    ],
)
def test_a_trainer_is_dedicated_on_a_device_that_serves_nothing(flags, is_dedicated, gpus):
    layout = Layout(ServeSettings(learn="folder", **flags), has_gpus=True)
    assert layout.for_trainer(["127.0.0.1:1"]).dedicated == is_dedicated
    assert (layout.num_gpus, layout.num_gpus_with_trainer) == gpus
