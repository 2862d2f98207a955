"""What the Makefile asks of pip, with stand-ins for pip and nvidia-smi."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

MAKEFILE = Path(__file__).parents[2] / "Makefile"
KERNEL = "services/paradraft/kernels/cpu/csrc/kernel.c"
SERVING, DEVELOPMENT = "--editable .", "--editable .[dev]"
OWN_INDEXES, TORCH_INDEX = "torch==2.13.0+cpu", "--index-url wheels"
PYTHON = """#!/bin/sh
case "$*" in
  *"show torch") test "$TORCH" = installed ;;
  *+cpu*) echo "$*" >> asked; case "$*" in *"$TORCH") ;; *) exit 1 ;; esac ;;
  *) echo "$*" >> asked ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    files = {".venv/bin/python": PYTHON, "nvidia-smi": '#!/bin/sh\ntest "$GPU" = yes\n'}
    for name, text in (files | dict.fromkeys(["pyproject.toml", "setup.py", KERNEL], "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    shutil.copy(MAKEFILE, tmp_path)

    def run(target, torch="installed", gpu="no", index="wheels"):
        """How each of pip's commands ended."""
        (tmp_path / "asked").write_text("")
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TORCH": torch, "GPU": gpu}
        subprocess.run(["make", target, f"TORCH_INDEX={index}"], cwd=tmp_path, env=env, check=True)
        commands = map(str.split, (tmp_path / "asked").read_text().splitlines())
        return [words[-1] if "+cpu" in words[-1] else " ".join(words[-2:]) for words in commands]

    return run


@pytest.mark.parametrize(
    ("machine", "attempts"),
    [
        ({"torch": "installed"}, []),
        ({"torch": OWN_INDEXES, "gpu": "yes"}, []),
        ({"torch": OWN_INDEXES}, [OWN_INDEXES]),
        ({"torch": TORCH_INDEX}, [OWN_INDEXES, TORCH_INDEX]),
        ({"torch": "nowhere"}, [OWN_INDEXES, TORCH_INDEX]),
        ({"torch": "nowhere", "index": ""}, [OWN_INDEXES]),
    ],
)
def test_it_prefers_a_cpu_build_of_torch_without_a_gpu(make, capfd, machine, attempts):
    assert make("install", **machine) == [*attempts, SERVING]
    assert ("the usual torch" in capfd.readouterr().out) == (machine["torch"] == "nowhere")


def test_it_installs_once_and_again_when_a_kernel_changes(make, tmp_path):
    assert make("install-dev") == [SERVING, DEVELOPMENT]
    assert make("install-dev") == make("install") == []
    os.utime(tmp_path / KERNEL, (time.time() + 60,) * 2)
    assert make("install-dev") == make("install") == [SERVING]
