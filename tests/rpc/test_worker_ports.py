"""Plain workers: their token, their TLS, their drain and their watchdog."""

import subprocess
import sys
from contextlib import ExitStack

import grpc
import pytest
import trustme

from paradraft.core.errors import UserError
from paradraft.rpc import security, verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.probe import Probe
from support.drafters import save_random_drafter
from support.processes import ADMIN_KEY, TEXT, Server, num_accepted, run_cli, running, wait_until

ONLY_FIVES = {"prompt": "a", "logit_bias": {"5": 100}, "return_metrics": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, tiny_drafter):
    """A gateway and a `replica`, with a token and TLS."""
    tls, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert(security.CERTIFIED_NAME)
    authority.cert_pem.write_to_path(tls / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(tls / "tls.crt")
    certificate.private_key_pem.write_to_path(tls / "tls.key")
    flags = ["--drafter", tiny_drafter, "--port=0", "--transport=grpc", "--no-lookup"]
    flags += ["--num-speculative-tokens=2", "--draft-timeout-ms=5000"]
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv(security.TOKEN_VARIABLE, "a token")
        patch.setenv(security.TLS_VARIABLE, str(tls))
        replica = stack.enter_context(running("replica", tiny_model, *flags))
        flags = ["--port=0", "--verifier-address", replica.address, "--admin-key", ADMIN_KEY]
        server = Server(stack.enter_context(running("gateway", tiny_model, *flags)))
        server.replica = replica
        yield server


def test_both_workers_want_the_token_and_tls(server, monkeypatch):
    workers = [(one["role"], one["address"]) for one in server.admin("workers").json()]
    assert [run_cli("probe", *one).returncode for one in workers] == [0, 0]
    for token in ("", "another"):
        monkeypatch.setenv(security.TOKEN_VARIABLE, token)
        assert all("UNAUTHENTICATED" in Probe(*one).find_fault() for one in workers)
    stub = verifier_pb2_grpc.VerifierStub(security.open_channel(workers[0][1]))
    with pytest.raises(grpc.RpcError, match="is missing or wrong"):
        next(stub.Generate(verifier_pb2.GenerateRequest(prompt=[1], max_tokens=1)))
    monkeypatch.setenv(security.TOKEN_VARIABLE, "a token")
    monkeypatch.delenv(security.TLS_VARIABLE)
    assert [run_cli("probe", *one).returncode for one in workers] == [2, 2]


def test_a_restarted_drafter_is_given_the_one_that_was_swapped_in(server, tiny_model, tmp_path):
    save_random_drafter(tmp_path, tiny_model, "peagle", [5])
    assert num_accepted(server.post(TEXT, **ONLY_FIVES)) < 8
    assert server.admin("drafter", source=str(tmp_path)).json()["version"] == 1
    assert num_accepted(server.post(TEXT, **ONLY_FIVES)) >= 8
    (victim,) = server.ready_workers("drafter")
    victim.kill()
    wait_until(lambda: num_accepted(server.post(TEXT, **ONLY_FIVES)) >= 8, 120)
    assert server.ready_workers("drafter")[0].pid != victim.pid


def test_sigterm_lets_a_verifier_finish_its_streams(server):
    body = {"prompt": "a", "n": 20, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", TEXT, json=body | {"speculation": False}) as response:
        server.replica.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert response.read().count(b'"finish_reason":"length"') == 20
    assert server.replica.wait(30) == 0


STALLING = """
import time
from paradraft.cli.main import main
from paradraft.verifier.native.engine import NativeEngine
NativeEngine.step = lambda *_: time.sleep(1000)
main()
"""


def test_a_verifier_whose_step_never_ends_exits(tiny_model):
    flags, program = ["--port=0", "--stall-seconds=1"], [sys.executable, "-c", STALLING]
    with running("verifier", tiny_model, *flags, program=program, stderr=subprocess.PIPE) as worker:
        stub = verifier_pb2_grpc.VerifierStub(security.open_channel(worker.address))
        request = verifier_pb2.GenerateRequest(prompt=[1], max_tokens=1)
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            next(stub.Generate(request, metadata=security.call_metadata()))
        assert worker.wait(30) == 1
        assert "--stall-seconds" in worker.stderr.read()


def test_off_loopback_a_worker_needs_a_token(monkeypatch):
    monkeypatch.delenv(security.TOKEN_VARIABLE, raising=False)
    security.check_host("localhost")
    for host in ("0.0.0.0", "::"):
        with pytest.raises(UserError, match="only with a token"):
            security.check_host(host)
    monkeypatch.setenv(security.TOKEN_VARIABLE, "a token")
    security.check_host("0.0.0.0")
