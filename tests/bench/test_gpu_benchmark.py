"""`make bench-gpu`, on a CPU at a tiny shape."""

import os
import re
import time
from functools import partial

import pytest
import torch

from paradraft.bench.gpu.isolation import Isolated
from paradraft.bench.gpu.run import run
from paradraft.bench.gpu.table import Case, Table
from paradraft.core.errors import UserError
from support.models import TINY

FIGURE = r" +\d+\.\d\d \(\d+\.\d\d\)"
SHAPE = {**TINY, "model_type": "qwen3", "num_hidden_layers": 6}


def test_it_times_everything_beside_its_floor(capfd):
    assert run(SHAPE, "cpu", repeats=1, contexts=(8, 40))
    rows = re.findall(rf"(?m)^(\D.*?)(?:{FIGURE}){{3}}$", capfd.readouterr().out)
    assert len(set(rows)) == (2 + 4) * 2 * 2 + 3
    assert {
        "Plain step, 8 tokens, greedy",
        "Round of peagle, 40 tokens, sampled",
        "Transfer by nccl",
    } <= set(rows)


def test_a_case_that_fails_leaves_the_others_their_figures(capsys):
    table = Table(torch.device("cpu"), repeats=1)
    table.add({"Division": lambda batch: Case(lambda: 1 / (batch - 8), 0)})
    assert re.fullmatch(rf"Division{FIGURE} +failed{FIGURE}\n", capsys.readouterr().out)
    with pytest.raises(UserError, match="1 of its cases"):
        table.check()


def test_work_goes_on_after_an_error_a_crash_and_a_hang():
    with Isolated() as process:
        assert "ValueError" in process.call(partial(int, "x"), 60)
        assert "status 3" in process.call(partial(os._exit, 3), 60)
        assert "over 1 s" in process.call(partial(time.sleep, 600), 1)
        assert "no time" in process.call(os.getpid, 0)
        assert process.call(os.getpid, 60) == ""
