"""Users' text leaves the folder of --learn when it should, and only then."""

import socket
import sys
from contextlib import ExitStack

import pytest

from paradraft.learning.folder import Folder
from paradraft.learning.recorder import prepare_recording
from paradraft.learning.store import Limits
from support.learning import made_up_record
from support.models import source_of
from support.processes import run_cli, running, serving, wait_until

EAGER = """
from paradraft.cli.main import main
from paradraft.learning import folder
folder.EXPIRY_SECONDS = 0.1
main()
"""


@pytest.fixture
def folder(tmp_path, tiny_model):
    folder = Folder.prepare(tmp_path / "learned")
    prepare_recording(folder, source_of(tiny_model), Limits(max_age_hours=2))
    return folder


def record(folder, *ages):
    folder.store.add([made_up_record(age_hours=age) for age in ages], Limits())
    return folder.store.entries("traffic")


def test_a_second_server_is_refused_before_it_touches_anything(folder, tiny_model):
    def contents():
        return {path: path.read_bytes() for path in folder.path.rglob("*.*") if path.is_file()}

    older_than_the_last_limit = record(folder, 3, 4)
    with serving(tiny_model, "--learn", folder.path):
        before = contents()
        for command in ("serve", "verifier", "replica"):
            flags = ["--port=0", "--learn", folder.path, "--learn-max-age=0.01"]
            result = run_cli(command, tiny_model, *flags)
            assert (result.returncode, "Another server" in result.stderr) == (2, True)
        assert contents() == before
    assert folder.store.entries("traffic") == older_than_the_last_limit != []


@pytest.mark.parametrize("ledger", ['{"format_version": 1, "ser', "[]", None])
def test_a_purge_needs_no_ledger(folder, ledger):
    record(folder, 1)
    for made in (folder.candidate, folder.versions / "1"):
        made.mkdir()
    path = folder.path / "ledger.json"
    path.write_text(ledger) if ledger else path.unlink()
    result = run_cli("learn", "purge", folder.path)
    assert (result.returncode, "1 remain" in result.stdout) == (0, True), result.stderr
    assert (folder.store.entries("traffic"), folder.candidate.exists()) == ([], False)
    assert run_cli("learn", "purge", folder.path, "--versions").returncode == 0
    assert not folder.list_versions()


@pytest.mark.parametrize("action", ["status", "unpin"])
def test_a_command_expires_old_requests(folder, action):
    _, new = record(folder, 3, 1)
    assert run_cli("learn", action, folder.path).returncode == 0
    assert folder.store.entries("traffic") == [new]


@pytest.mark.parametrize("service", ["gateway", "trainer"])
def test_so_does_a_service_while_no_verifier_runs(folder, tiny_model, service):
    _, new = record(folder, 3, 1)
    with ExitStack() as stack:
        nobody = stack.enter_context(socket.socket())
        nobody.bind(("127.0.0.1", 0))
        flags = ["--port=0", f"--verifier-address=127.0.0.1:{nobody.getsockname()[1]}"]
        program = [sys.executable, "-c", EAGER]
        stack.enter_context(
            running(service, tiny_model, *flags, "--learn", folder.path, program=program)
        )
        wait_until(lambda: folder.store.entries("traffic") == [new])
        record(folder, 1.9999)
        wait_until(lambda: folder.store.entries("traffic") == [new])


def test_a_folder_that_states_no_limit_loses_nothing(tmp_path):
    folder = Folder.prepare(tmp_path)
    folder.store.add([made_up_record(age_hours=1000)], Limits(max_age_hours=2000))
    folder.expire()
    assert folder.store.entries("traffic")
