"""`make bench-gpu`, on a CPU at a tiny shape."""

import os
import re
import time
from functools import partial
from pathlib import Path

from paradraft.bench.gpu.engines import time_engines
from paradraft.bench.gpu.isolation import Isolated
from paradraft.bench.gpu.run import run, run_groups
from paradraft.bench.gpu.table import Case, Table
from paradraft.core.errors import UserError
from paradraft.core.settings.engine import Hardware
from paradraft.kernels.hardware import open_backend
from paradraft.speculation.sources import context_sync
from support.models import TINY

FIGURE = r" +\d+\.\d\d \(\d+\.\d\d\)"
SHAPE = {**TINY, "model_type": "qwen3", "num_hidden_layers": 6}


def test_it_times_everything_beside_its_floor(capfd):
    assert run(SHAPE, "cpu", repeats=1, contexts=(8, 40))
    rows = re.findall(rf"(?m)^(\D.*?)(?:{FIGURE}){{3}}$", capfd.readouterr().out)
    assert len(set(rows)) == (2 + 4) * 2 * 2 + 3 * 2 + 3
    assert {
        "The engine, a separate drafter",
        "Plain step, 8 tokens, greedy",
        "Round of peagle, 40 tokens, sampled",
        "Round by nccl",
        "Round by ipc",
    } <= set(rows)


def test_the_engine_is_timed_once_its_drafter_has_caught_up(monkeypatch, tmp_path, capsys):
    # As at Qwen3-8B's shape, a step hands over less than two prompts' states.
    monkeypatch.setattr(context_sync, "MAX_EXTEND_BYTES", 60 * 5 * TINY["hidden_size"] * 2)
    backend = open_backend(Hardware())
    time_engines(SHAPE, 40, backend, Table(backend.device, 1, tmp_path / "trace", ()))
    assert re.search(rf"in its process(?:{FIGURE}){{3}}", capsys.readouterr().out)


def crash_at_eight(backend, table):
    table.add({"Crash": lambda batch: Case(partial(os._exit, 3) if batch == 8 else os.getpid, 0)})


def fail_to_load(backend, table):
    raise UserError("No memory.")


def test_a_case_that_kills_its_process_leaves_the_others_their_figures(capfd):
    assert not run_groups({"Loading": fail_to_load, "Crashing": crash_at_eight}, "cpu", repeats=1)
    printed = capfd.readouterr().out
    assert "Loading failed: No memory." in printed
    assert "Crash, 8 at once failed: its process ended with status 3" in printed
    assert re.search(rf"(?m)^Crash{FIGURE} +failed{FIGURE}$", printed)


def test_work_goes_on_after_an_error_and_a_hang():
    with Isolated() as process:
        assert "ValueError" in process.call(partial(int, "x"), 60).failure
        assert "over 1 s" in process.call(partial(time.sleep, 600), 1).failure
        assert "no time" in process.call(os.getpid, 0).failure
        assert process.call(os.getcwd, 60) == (str(Path.cwd()), "")
