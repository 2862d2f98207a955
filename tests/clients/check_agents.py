"""Coding agents edit a file, as a scripted model tells them to. `make test-clients` runs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.models import save_byte_tokenizer, save_tiny_model
from support.scripted import serving_a_script
from support.templates import TEMPLATES

BIN = Path(__file__).parents[2] / ".venv" / "agents" / "node_modules" / ".bin"
TASK, THOUGHT, DONE = "Greet the whole world.", "One word must change.", "The greeting is fixed."
PATCH = """*** Begin Patch
*** Update File: greeting.txt
@@
-Hello, Oslo
+Hello, world
*** End Patch"""


@pytest.fixture(scope="module", params=["hermes", "qwen3_coder"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = save_tiny_model(folder / "model", "qwen3", max_position_embeddings=2**18)
    save_byte_tokenizer(model, TEMPLATES[request.param])
    with serving_a_script(model, folder, "--served-model-name=local", "--api-key=key") as server:
        server.tool_format = request.param
        yield server


@pytest.fixture
def edit(server, tmp_path):
    """Runs an agent in a project, with a home of its own."""

    def edit(command, tool, arguments, **variables):
        if server.tool_format == "hermes":
            call = json.dumps({"name": tool, "arguments": arguments})
        else:
            pairs = (f"<parameter={key}>\n{arguments[key]}\n</parameter>\n" for key in arguments)
            call = f"<function={tool}>\n{''.join(pairs)}</function>"
        calling = f"<think>{THOUGHT}</think><tool_call>\n{call}\n</tool_call>"
        server.script.set(
            ("[tool]", DONE), (f'"name": "{tool}"', calling), ("", "A title"), delay=1
        )
        (project := tmp_path / "project").mkdir()
        (file := project / "greeting.txt").write_text("Hello, Oslo\n")
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PARADRAFT_API_KEY": "key"}
        options = {
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
            "timeout": 200,
        }
        done = subprocess.run([*command, TASK], cwd=project, env=env | variables, **options)
        assert (done.returncode, DONE in done.stdout) == (0, True), done.stdout + done.stderr
        assert file.read_text() == "Hello, world\n", done.stdout + done.stderr
        prompts = (request["prompt"] for request in server.script.requests)
        first, *_, last = (prompt for prompt in prompts if f'"name": "{tool}"' in prompt)
        assert last.startswith(first)  # so its next turn finds the prefix cache
        assert THOUGHT in last

    return edit


def test_codex(server, edit, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(f"""
        model = "local"
        model_provider = "paradraft"
        [model_providers.paradraft]
        name = "Paradraft"
        base_url = "{server.url}/v1"
        env_key = "PARADRAFT_API_KEY"
    """)
    command = [BIN / "codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write"]
    edit(command, "exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}\nEOF"})


def test_opencode(server, edit):
    options = {"baseURL": f"{server.url}/v1", "apiKey": "{env:PARADRAFT_API_KEY}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"local": {}}}
    config = {"provider": {"paradraft": provider}, "model": "paradraft/local"}
    change = {"filePath": "greeting.txt", "oldString": "Oslo", "newString": "world"}
    edit([BIN / "opencode", "run"], "edit", change, OPENCODE_CONFIG_CONTENT=json.dumps(config))


def test_claude_code(server, edit):
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": "key"}
    variables |= {"ANTHROPIC_MODEL": "local", "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local"}
    command = [BIN / "claude", "--allowedTools=Bash", "--print"]
    edit(command, "Bash", {"command": "sed -i s/Oslo/world/ greeting.txt"}, **variables)
