"""`make bench-gpu`, on a CPU at a tiny shape."""

import os
import re
import time
from functools import partial
from pathlib import Path

from paradraft.bench.gpu.isolation import Isolated
from paradraft.bench.gpu.run import run, run_groups
from paradraft.bench.gpu.table import Case
from paradraft.core.errors import UserError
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
