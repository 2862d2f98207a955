"""Requests that Schemathesis makes up from the server's own OpenAPI document."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import save_tiny_model
from support.processes import TEXT, num_accepted, serving

BYSTANDER = {"prompt": "abc" * 9, "max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def server(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3")
    (model / "generation_config.json").write_text('{"max_new_tokens": 8}')
    with serving(model, "--num-speculative-tokens=4", "--threads=1", "--api-key=key") as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


def test_nothing_that_schemathesis_sends_gives_a_500_or_disturbs_a_bystander(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--header=authorization: Bearer key", "--seed=1", "--max-examples=40"]
    command += ["--checks=not_a_server_error,content_type_conformance,response_schema_conformance"]
    command += ["--phases=coverage,fuzzing", "--suppress-health-check=all", "--no-shrink"]
    expected, replies = server.post(TEXT, **BYSTANDER)["choices"], []
    with ThreadPoolExecutor() as pool:
        fuzzing = pool.submit(subprocess.run, command, capture_output=True, text=True, cwd=tmp_path)
        while not fuzzing.done():
            replies.append(server.post(TEXT, **BYSTANDER, return_metrics=True))
    assert fuzzing.result().returncode == 0, fuzzing.result().stdout
    assert server.metric("vllm:request_success_total") > len(replies) + 10
    assert all(reply["choices"] == expected and num_accepted(reply) for reply in replies)
