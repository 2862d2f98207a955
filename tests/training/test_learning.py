"""`--learn` from end to end, in real processes."""

import json
import shutil
import stat
import threading
from contextlib import contextmanager

import psutil
import pytest
from tokenizers import Tokenizer

from paradraft.learning.folder import Folder
from paradraft.learning.records import read_record
from support.drafters import save_random_drafter
from support.learning import (
    FLAGS,
    PATIENCE,
    SOME_EVIDENCE,
    UNSEEN,
    accepted_on_unseen,
    learning_of,
    save_learnable_model,
    send_traffic,
    wait_for,
)
from support.processes import (
    ADMIN_KEY,
    has_ended,
    run_cli,
    serving,
    wait_until,
)

TEMPLATE = "Given\n{{ messages[0].content }}\nsay"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_learnable_model(tmp_path_factory.mktemp("learnable"))


@contextmanager
def learning(model, folder, *more, **options):
    arguments = (model, "--drafter", "none", "--learn", folder, "--admin-key", ADMIN_KEY)
    with serving(*arguments, *FLAGS, *more, **options) as server:
        yield server


def drafts_in(report):
    return sum(point["drafts"] for point in report["history"])


def learn(*arguments):
    done = run_cli("learn", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def kept_busy(server):
    """Gives the texts of the requests that it sends meanwhile, three at a time."""
    texts, done = [], threading.Event()

    def ask():
        while not done.is_set():
            texts.append(send_traffic(server, UNSEEN[:2], learn=False))

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        yield texts
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.fixture(scope="module")
def learned(model, tmp_path_factory):
    """Two replicas under Ray learn a first drafter, though their first trainer is killed."""
    folder, seen = tmp_path_factory.mktemp("learning") / "new", {}
    with learning(model, folder, "--replicas", 2, "--chat-template", TEMPLATE, ray=True) as server:
        seen["plain"] = send_traffic(server, UNSEEN, learn=False, speculation=False)
        seen["accepted before"] = accepted_on_unseen(server)
        send_traffic(server, range(100))
        wait_for(server, trainer="training")
        (trainer,) = server.ready_workers("trainer")
        wait_until(trainer.children)
        (job,) = trainer.children()
        with kept_busy(server) as seen["during the kill"]:
            wait_until(lambda: job.status() == psutil.STATUS_STOPPED)
            trainer.kill()
            wait_until(lambda: has_ended(job))
        wait_for(server, version=1)
        seen["accepted after"] = accepted_on_unseen(server)
        seen["after"] = send_traffic(server, UNSEEN, learn=False)
        # The history is sampled by the clock, so a short one may hold only a hard request's drafts.
        wait_until(lambda: accepted_on_unseen(server) and drafts_in(learning_of(server)) > 500)
        seen["admin"] = server.admin("drafter").json()
        seen["restarts"] = server.metric("paradraft:worker_restarts_total", role="trainer")
        seen["metrics"] = {
            name: server.metric(f"paradraft:{name}")
            for name in ("learned_version", "learned_from_tokens", "recorded_requests_total")
        }
    return folder, seen


@pytest.fixture
def copy(learned, tmp_path):
    return shutil.copytree(learned[0], tmp_path / "moved")


def test_a_model_without_a_drafter_gets_one_on_every_replica(learned):
    folder, seen = learned
    assert seen["accepted before"] == 0
    assert seen["accepted after"] > 50
    assert seen["after"] == seen["plain"]
    replicas = [(one["source"], one["available"]) for one in seen["admin"]["replicas"]]
    assert replicas == [(str(folder / "versions/1"), True)] * 2


def test_the_trainers_death_harms_no_request(learned):
    _, seen = learned
    assert seen["restarts"] == 1
    assert seen["during the kill"]
    assert all(texts == seen["plain"][:2] for texts in seen["during the kill"])


def test_the_admin_route_and_the_metrics_say_what_it_learned_from(learned):
    folder, seen = learned
    report, store = seen["admin"]["learning"], Folder(folder).store
    (version,) = report["versions"]
    assert report["recorded"] == {"requests": 100, "tokens": 6000, "dropped": 0}
    assert 60 < version["requests"] <= 100 - version["held_out_requests"]
    assert version["after"]["accepted_length"] > 1.3 * version["before"]["accepted_length"]
    num_tokens = sum(point["drafts"] * point["accepted_length"] for point in report["history"])
    assert num_tokens / drafts_in(report) > 1.3
    assert [*seen["metrics"].values()] == [1, 60 * version["requests"], 100]
    assert len({entry.prompt_key for entry in store.entries("general")}) > 40


def test_the_general_prompts_are_asked_in_the_servers_chat_template(model, learned):
    store, codec = Folder(learned[0]).store, Tokenizer.from_file(str(model / "tokenizer.json"))
    records = [read_record(store.path_of(entry)) for entry in store.entries("general")]
    prompts = [codec.decode(one.tokens[: one.num_prompt_tokens].tolist()) for one in records]
    assert prompts
    assert all(prompt.startswith("Given\n") and prompt.endswith("\nsay") for prompt in prompts)


def test_its_files_are_private(learned):
    paths = [learned[0], *learned[0].rglob("*")]
    assert len(paths) > 100
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_a_restart_resumes_and_versions_can_be_restored_pinned_and_purged(model, copy, learned):
    plain = learned[1]["plain"]
    with learning(model, copy) as server:
        assert str(copy / "versions/1") in server.process.banner
        assert accepted_on_unseen(server) == learned[1]["accepted after"]

        with kept_busy(server) as during_swaps:
            learn("restore", copy, 0)
            wait_for(server, version=0)
            learn("pin", copy, 1)
            wait_for(server, version=1, pinned=True, trainer="pinned")
        assert during_swaps
        assert all(texts == plain[:2] for texts in during_swaps)
        assert accepted_on_unseen(server) == learned[1]["accepted after"]

        learn("unpin", copy)
        assert server.admin("drafter", source="lookup").json()["learning"]["pinned"]
        assert "Drafter: lookup, pinned" in learn("status", copy)
        swapped = server.admin("drafter", source=str(copy / "versions/1")).json()["learning"]
        assert (swapped["version"], swapped["pinned"]) == (1, False)

        assert "1 remain" in learn("purge", copy)
        assert [path.parent.name for path in copy.rglob("*.safetensors")] == ["1"]
        learn("purge", copy, "--versions")
        wait_for(server, version=0, stored={"requests": 0, "bytes": 0})
        assert not list(copy.rglob("*.safetensors"))
        assert send_traffic(server, UNSEEN) == plain


def test_a_worse_version_is_rolled_back_and_a_damaged_one_refused(model, copy, learned, tmp_path):
    folder, poor = Folder(copy), save_random_drafter(tmp_path / "poor", model)

    def promote(checkpoint):
        with folder.edit() as ledger:
            number = ledger.promote(SOME_EVIDENCE, ledger.tried_until, 0).number
            shutil.copytree(checkpoint, folder.source_of(number))

    def standings():
        return [version.standing for version in folder.read().versions]

    with learning(model, copy) as server:
        with kept_busy(server) as texts:
            promote(poor)
            wait_until(lambda: standings() == ["kept", "rolled_back"], PATIENCE)
            wait_for(server, version=1)
            (poor / "model.safetensors").write_bytes(b"cut short")
            promote(poor)
            wait_until(lambda: standings() == ["kept", "rolled_back", "refused"])
        assert all(pair == learned[1]["plain"][:2] for pair in texts)
        assert accepted_on_unseen(server) == learned[1]["accepted after"]
        assert server.metric("paradraft:candidates_total", outcome="rolled_back") == 1

        (copy / "ledger.json").write_text("damaged")
        server.worker("verifier").kill()
        assert send_traffic(server, UNSEEN) == learned[1]["plain"]


def test_a_version_is_an_ordinary_checkpoint(copy, tmp_path):
    done = run_cli("export", copy / "versions/1", "--out", tmp_path / "exported")
    assert done.returncode == 0, done.stderr
    config = json.loads((tmp_path / "exported/config.json").read_text())
    assert config["speculators_model_type"] == "eagle3"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --learn-max-disk 1GB", "--learn-max-disk needs --learn"),
        ("verifier --learn-max-age 1", "--learn-max-age needs --learn"),
        ("serve --learn {}/new --learn-max-disk 0", "at least 1MB"),
        ("serve --learn {}/new --drafter-in-process", "--drafter-in-process rules out"),
        ("serve --learn {}/new --learn-algorithm dflash", "bundled keeps its own"),
        ("serve --port 0 --learn {}", "holds other files"),
        ("serve --port 0 --learn {}/notes.txt", "Cannot learn in"),
        ("trainer --learn {}/new --learn-device cuda:63", "needs a GPU"),
        ("learn purge {} --versions", "not a folder of --learn"),
    ],
)
def test_a_setting_is_refused_with_its_cause(tmp_path, arguments, cause):
    (tmp_path / "notes.txt").write_text("mine")
    done = run_cli(*arguments.format(tmp_path).split())
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
