"""The SDKs that agents are built on, with the real model. `make test-sdks` runs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".venv" / "sdks" / "bin" / "python"
SDKS = ["openai_chat", "openai_responses", "anthropic_messages", "agents_sdk", "lite_llm"]


@pytest.mark.parametrize("sdk", [*SDKS, "lite_llm_messages"])
def test_a_tools_result_reaches_the_answer(drafting_server, sdk):
    server, env = drafting_server, os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    counters = ["paradraft:accepted_tokens_total", "vllm:prefix_cache_hits_total"]
    before = list(map(server.metric, counters))
    command = [PYTHON, HERE / "sdk_app.py", sdk, server.url, server.model]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["asked"] == ["Paris"]
    assert "foggy" in seen["answer"]
    assert all(server.metric(name) > old for name, old in zip(counters, before, strict=True))
