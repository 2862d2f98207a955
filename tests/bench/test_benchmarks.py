"""The scripts in benchmarks/, which nothing else imports."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LIBRARIES = {"material_prompts.py", "servers.py"}
SCRIPTS = sorted({path.name for path in BENCHMARKS.glob("*.py")} - LIBRARIES)


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_imports_and_explains_itself(script):
    result = run(script, "--help")
    assert result.stdout.startswith(f"usage: {script}"), result.stderr


def test_startup_refuses_a_folder_that_is_no_checkout(tmp_path):
    assert "has no services/paradraft" in run("startup.py", tmp_path, "--", "--no-ray").stderr


def test_a_recipes_constant_must_exist(tmp_path):
    flags = ["--data-dir", tmp_path, "--algorithm=dspark", "--set=training.objective.TYPO=1"]
    assert "has no attribute 'TYPO'" in run("recipes.py", *flags).stderr
