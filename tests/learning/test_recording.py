"""What a learning verifier keeps of its requests, and what it never lets that cost them."""

import os
import random
import resource
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.files import locked
from paradraft.core.generation import Request
from paradraft.learning import recorder as recording
from paradraft.learning.folder import Folder
from paradraft.learning.recorder import TrafficRecorder, prepare_recording
from paradraft.learning.records import read_record
from paradraft.learning.store import Limits, key_of_prompt
from paradraft.speculation.recording import Ended
from paradraft.speculation.states import StateRows
from support.drafters import ScriptedDrafter, foresight
from support.learning import SOME_EVIDENCE, assert_states_are_the_models, made_up_record
from support.models import add, generate, make_engine, random_tokens, save_tiny_model, source_of
from support.processes import wait_until


@pytest.fixture
def folder(tmp_path):
    return Folder.prepare(tmp_path / "learned")


@pytest.fixture
def engine(tiny_model, folder):
    engine = make_engine(tiny_model)
    settings = prepare_recording(folder, source_of(tiny_model), Limits())
    with closing(TrafficRecorder(settings)) as engine.driver.recorder:
        yield engine


def requests_of(count, seed=0, **fields):
    rng = random.Random(seed)
    shared = random_tokens(rng, 40)  # a prefix hit computes no states
    prompts = [shared + random_tokens(rng, rng.randint(1, 30)) for _ in range(count)]
    return [Request(prompt=one, max_tokens=30, ignore_eos=True, **fields) for one in prompts]


def recorded(folder, count):
    wait_until(lambda: len(folder.store.entries("traffic")) == count)
    return folder.store.entries("traffic")


@pytest.mark.parametrize("is_drafting", [True, False])
def test_it_keeps_committed_tokens_and_the_models_states(engine, folder, tiny_model, is_drafting):
    requests = requests_of(4)
    answers = generate(make_engine(tiny_model), requests)
    texts = [[*request.prompt, *answer] for request, answer in zip(requests, answers, strict=True)]
    if is_drafting:
        drafter = ScriptedDrafter(foresight(texts, random.Random(0)))
        engine.driver.install(drafter, use_lookup=False, fixed_length=4)
    assert generate(engine, requests[:1]) + generate(engine, requests[1:], 1) == answers
    assert engine.stats.prefix_cache_hits
    assert (sum(engine.stats.accepted_by_position) > 40) == is_drafting

    by_key = {entry.prompt_key: entry for entry in recorded(folder, 4)}
    for request, text in zip(requests, texts, strict=True):
        entry = by_key[key_of_prompt(request.prompt)]
        record = read_record(folder.store.path_of(entry))
        assert (record.num_prompt_tokens, record.tokens.tolist()) == (len(request.prompt), text)
        assert entry.layers == ((1, 3, 4) if is_drafting else (1, 2, 3, 4))
        assert_states_are_the_models(record, entry.layers, tiny_model)


def test_a_cancelled_request_is_kept_and_one_that_opts_out_is_not(engine, folder):
    generate(engine, requests_of(2, recording="none"))
    (cancelled,) = requests_of(1, seed=1)
    add(engine, 9, cancelled)
    for _ in range(10):
        engine.step(list)
    engine.remove(9)
    (entry,) = recorded(folder, 1)
    assert (entry.prompt_key, entry.num_generated) == (key_of_prompt(cancelled.prompt), 10)


def test_states_that_are_nan_are_not_kept(engine, folder):
    def read_states(start, end):
        return StateRows.of(torch.full((end - start, 2, 60), torch.nan))

    engine.driver.recorder.record(Ended(0, [*range(9)], 2, "traffic", (1, 4), read_states))
    wait_until(lambda: engine.driver.recorder.stats.dropped["no_states"] == 1)
    assert folder.store.entries("traffic") == []


def test_only_the_end_of_a_long_prompt_is_kept(engine, folder):
    prompt = random_tokens(random.Random(0), 400)
    (answer,) = generate(engine, [Request(prompt=prompt, max_tokens=8, ignore_eos=True)])
    record = read_record(folder.store.path_of(*recorded(folder, 1)))
    assert (record.num_prompt_tokens, record.tokens.tolist()) == (256, prompt[-256:] + answer)


def test_steps_go_on_while_the_store_hangs_and_the_surplus_is_counted(engine, folder, monkeypatch):
    monkeypatch.setattr(recording, "MAX_QUEUED_BYTES", 100_000)
    stats = engine.driver.recorder.stats
    with locked(folder.path / ".store.lock"):
        assert all(len(answer) == 30 for answer in generate(engine, requests_of(10)))
        assert (stats.requests, stats.dropped["behind"]) == (0, 7)
    wait_until(lambda: stats.requests == 3)
    generate(engine, requests_of(1), first_id=10)
    wait_until(lambda: stats.requests == 4)


def test_a_write_that_fails_half_way_is_counted_and_leaves_nothing(engine, folder):
    stats, usual = engine.driver.recorder.stats, resource.getrlimit(resource.RLIMIT_FSIZE)
    long, short = requests_of(1)[0], Request(prompt=[1], max_tokens=5, ignore_eos=True)
    long = replace(long, max_tokens=440)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, usual[1]))
    try:
        generate(engine, [long])
        wait_until(lambda: stats.dropped["disk"] == 1)
        assert list((folder.path / "traffic").iterdir()) == []
        generate(engine, [short], first_id=1)
        wait_until(lambda: stats.requests == 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_writer_that_is_killed_in_mid_write_leaves_only_whole_records(folder):
    script = f"""
import os, signal
from paradraft.learning.folder import Folder
from paradraft.learning.store import Entry, Limits
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
entry = Entry(2**62, 2, 20, 9, (1,), "traffic")
Folder({str(folder.path)!r}).store.add([(entry, b"a secret")], Limits())
"""
    whole = folder.store.add([made_up_record()], Limits())
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert len(list((folder.path / "traffic").iterdir())) == 2
    assert folder.store.entries("traffic") == whole == folder.store.add([], Limits())
    assert len(list((folder.path / "traffic").iterdir())) == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_store_keeps_the_newest_within_its_size(folder, seed):
    rng, limits, added = random.Random(seed), Limits(max_bytes=200_000), []
    for key in range(40):
        kind = rng.choice(["traffic", "traffic", "general"])
        entry, content = made_up_record(key, rng.choice([4, 30, 90, 900]), kind)
        held = folder.store.add([(entry, content)], limits)
        added += [entry] if kind == "traffic" and entry.num_generated < 900 else []
        on_disk = sum(path.stat().st_size for path in folder.path.glob("*/*.safetensors"))
        assert on_disk == sum(one.num_bytes for one in held) <= limits.max_bytes
        assert sum(one.num_bytes for one in held if one.kind == "general") <= 50_000
        traffic = folder.store.entries("traffic")
        assert traffic == added[len(added) - len(traffic) :]
    assert 100_000 < on_disk < sum(one.num_bytes for one in added)


def test_old_requests_are_deleted_without_any_traffic(folder, tiny_model):
    old, new = made_up_record(age_hours=3), made_up_record(age_hours=1)
    general = made_up_record(kind="general", age_hours=3)
    folder.store.add([old, new, general], Limits())
    settings = prepare_recording(folder, source_of(tiny_model), Limits(max_age_hours=2))
    with closing(TrafficRecorder(settings)):
        assert recorded(folder, 1) == [new[0]]
    assert folder.store.entries("general") == [general[0]]


def test_a_purge_also_covers_what_waited_to_be_written(folder):
    waiting = made_up_record(age_hours=0.001)
    assert folder.purge(versions=False) == 0
    assert folder.store.add([waiting], Limits()) == []
    assert folder.store.add([made_up_record(age_hours=-0.001)], Limits())


def test_a_purge_of_versions_leaves_none_serving_even_if_the_server_began_with_one(folder):
    (folder.versions / "1").mkdir()
    with folder.edit() as ledger:
        ledger.promote(SOME_EVIDENCE, 0, 0)
        ledger.started_with = folder.choice_of(f"{folder.path}/./versions/1/")
    folder.purge(versions=True)
    assert (folder.read().serving, list(folder.versions.iterdir())) == ("lookup", [])


@pytest.mark.parametrize("size", [0, 5, 100, 2000])
def test_a_record_that_is_cut_short_is_not_read(folder, size):
    path = folder.store.path_of(*folder.store.add([made_up_record()], Limits()))
    assert read_record(path)
    os.truncate(path, size)
    assert read_record(path) is None


def test_a_folder_of_another_model_or_a_later_format_is_refused(folder, tiny_model, tmp_path):
    prepare_recording(folder, source_of(tiny_model), Limits())
    other = save_tiny_model(tmp_path / "other", "qwen3", seed=1)
    with pytest.raises(UserError, match="another model"):
        prepare_recording(folder, source_of(other), Limits())
    (folder.path / "ledger.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format_version 2"):
        Folder.prepare(folder.path)


def test_a_folder_of_version_1_opens():
    folder = Folder(Path(__file__).parents[1] / "data/learned-v1")
    ledger, (entry,) = folder.read(), folder.store.entries("traffic")
    assert (ledger.serving, ledger.current.evidence.after.accepted_length) == (1, 2.5)
    record = read_record(folder.store.path_of(entry))
    assert (entry.layers, entry.num_generated, record.num_prompt_tokens) == ((1, 3, 4), 4, 5)
    assert record.tokens.tolist() == [*range(9)]
    assert record.states.equal(torch.ones(8, 3, 60, dtype=torch.bfloat16))
