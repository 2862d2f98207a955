"""The package as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import serving

ROOT = Path(__file__).parents[2]
QUESTION = "Sam has 8 boxes of 12 eggs. How many eggs does he have?"


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "services", tmp_path / "source" / "services", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def build_wheel(source):
    """By way of a source distribution, which must hold all that the wheel needs."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    return next((source / "dist").glob("*.whl"))


def commit_to_git(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def install(requirement, target, **environment):
    """Returns the options that start the installed command."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    command = [*pip, "--no-cache-dir", "--target", target, requirement]
    subprocess.run(command, check=True, env=os.environ | environment)
    env = os.environ | {"PYTHONPATH": str(target)}
    return {"program": [target / "bin" / "paradraft"], "env": env, "cwd": target.parent}


def kernel_libraries(worker):
    return [region.path for region in worker.memory_maps() if "kernels/cpu/_kernels" in region.path]


def test_an_installed_server_has_its_kernels_and_its_drafter(source, tmp_path, smollm):
    with serving(**install(build_wheel(source), tmp_path / "site")) as server:
        assert server.answer(QUESTION) == server.answer(QUESTION, speculation=False)
        assert server.accepted() > 5
        for role in ("verifier", "drafter"):
            (library,) = kernel_libraries(server.worker(role))
            assert library.startswith(str(tmp_path / "site"))


def test_from_git_without_a_compiler_it_runs_on_torch_and_says_so(source, tmp_path, server):
    options = install(commit_to_git(source), tmp_path / "site", CC="false")
    drafting = ["--num-speculative-tokens=2", "--draft-timeout-ms=5000"]  # however slow torch is
    with serving(*drafting, stderr=subprocess.PIPE, **options) as fallback:
        assert fallback.answer(QUESTION, max_tokens=24) == server.answer(QUESTION, max_tokens=24)
        assert fallback.accepted() > 0
        assert not kernel_libraries(fallback.worker("verifier"))
        fallback.process.terminate()
        assert "kernels were not built" in fallback.process.stderr.read()
