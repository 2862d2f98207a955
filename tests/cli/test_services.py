"""The services as separate processes, started as docker-compose.yml starts them."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
import yaml

from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc, verifier_pb2_grpc
from paradraft.rpc.messages import encode_request
from paradraft.rpc.transport import CHANNEL_OPTIONS
from support.models import save_tiny_model
from support.processes import Server, run_cli, running, wait_until

COMPOSE = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())
VERIFIER_FLAGS = ["--no-lookup", "--num-speculative-tokens=4"]
VERIFIER_FLAGS += ["--draft-timeout-ms=2000"]  # a slow machine is no miss
QUESTION = "A farm has 12 cows and 3 times as many hens. How many animals are there?"


class Stack(ExitStack):
    def __init__(self):
        super().__init__()
        self.processes, self._addresses = {}, {}

    def start(self, role, *extra):
        """The role's own command, moved to loopback and to a free port, or to its earlier one."""
        command = " ".join(COMPOSE["services"][role]["command"])
        compose_port = command.partition("--port=")[2].split()[0]
        for old, new in self._addresses.items():
            command = command.replace(old, new)
        port = self.processes[role].address.split(":")[1] if role in self.processes else 0
        arguments = [*command.split(), "--host=127.0.0.1", f"--port={port}", *extra]
        process = self.processes[role] = self.enter_context(running(*arguments))
        self._addresses[f"{role}:{compose_port}"] = process.address
        return process


@pytest.fixture(scope="module")
def stack(smollm):
    with Stack() as stack:
        stack.start("drafter")
        stack.start("verifier", *VERIFIER_FLAGS)
        stack.server = Server(stack.start("gateway", "--failover-seconds=1"))
        yield stack


def text_while(chunks, disturb):
    text = "".join(next(chunks).choices[0].delta.content for _ in range(2))
    disturb()
    return text + "".join(chunk.choices[0].delta.content for chunk in chunks)


def assert_speculation_returns(server, plain):
    wait_until(lambda: server.metric("paradraft:drafter_available") == 1)
    before = server.accepted()
    assert server.answer(QUESTION) == plain
    assert server.accepted() - before > 10


def test_a_frozen_drafter_costs_one_deadline_and_is_used_again_when_it_thaws(stack):
    server, drafter = stack.server, stack.processes["drafter"]
    plain = server.answer(QUESTION, speculation=False)
    assert_speculation_returns(server, plain)
    misses = server.metric("paradraft:drafter_misses_total")
    try:
        stream = server.chat(QUESTION, stream=True, max_tokens=200, extra={"ignore_eos": True})
        assert text_while(stream, drafter.suspend).startswith(plain)
        assert server.answer(QUESTION) == plain
        assert server.metric("paradraft:drafter_misses_total") == misses + 1
    finally:
        drafter.resume()
    assert_speculation_returns(server, plain)


def test_a_drafter_frozen_before_a_prompt_holds_up_nothing(stack):
    server, drafter = stack.server, stack.processes["drafter"]
    plain = server.answer(QUESTION, speculation=False)
    drafter.suspend()
    try:
        assert server.answer(QUESTION, timeout=20) == plain
        assert server.metric("paradraft:drafter_available") == 0
        assert server.metric("paradraft:speculation_off", reason="drafter_unavailable") == 1
    finally:
        drafter.resume()
    server.answer(QUESTION)
    assert_speculation_returns(server, plain)


def test_a_killed_drafter_costs_only_speed_and_its_successor_takes_over(stack):
    server = stack.server
    plain = server.answer(QUESTION, speculation=False)
    assert text_while(server.chat(QUESTION, stream=True), stack.processes["drafter"].kill) == plain
    assert server.answer(QUESTION) == plain
    assert server.metric("paradraft:drafter_available") == 0
    assert server.http.get("/ready").status_code == 200
    stack.start("drafter")
    assert_speculation_returns(server, plain)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.9, seed=7)], ids=str)
def test_a_stream_resumes_from_the_tokens_already_generated(stack, sampling):
    with grpc.insecure_channel(stack.processes["verifier"].address, CHANNEL_OPTIONS) as channel:

        def generate(request):
            replies = verifier_pb2_grpc.VerifierStub(channel).Generate(encode_request(request))
            return [token for reply in replies for token in reply.tokens]

        request = Request(prompt=[504, 2240], max_tokens=30, sampling=sampling, ignore_eos=True)
        whole = generate(request)
        assert generate(replace(request, generated=whole[:11], cache_salt="cold")) == whole[11:]
        with pytest.raises(grpc.RpcError, match="outside the vocabulary"):
            generate(replace(request, generated=[10**6]))


def test_the_gateway_is_not_ready_without_its_verifier_and_recovers(stack):
    server = stack.server
    plain = server.answer(QUESTION, speculation=False)
    stack.processes["verifier"].terminate()
    assert stack.processes["verifier"].wait(20) == 0
    wait_until(lambda: server.http.get("/ready").status_code == 503)
    statuses = [server.http.get(path).status_code for path in ("/health", "/ready", "/metrics")]
    assert statuses == [200, 503, 200]
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    stack.start("verifier", *VERIFIER_FLAGS)
    wait_until(lambda: server.http.get("/ready").status_code == 200)
    assert_speculation_returns(server, plain)


def test_a_drafter_refuses_another_model_and_a_stale_epoch(tmp_path, tiny_model, tiny_drafter):
    same_shape = save_tiny_model(tmp_path, "qwen3", seed=1)
    with running("drafter", tiny_model, "--drafter", tiny_drafter, "--port", 0) as drafter:
        result = run_cli("verifier", same_shape, "--drafter-address", drafter.address, "--port", 0)
        assert result.returncode == 2
        assert "the verifier runs another model" in result.stderr
        stub = drafter_pb2_grpc.DrafterStub(grpc.insecure_channel(drafter.address, CHANNEL_OPTIONS))
        with pytest.raises(grpc.RpcError, match="epoch is over"):
            stub.Draft(drafter_pb2.DraftRequest(epoch=1))
