"""`paradraft doctor`, as far as a CPU takes it. tests/gpu runs it on a GPU."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from paradraft.bench.doctor import machine, serving
from paradraft.bench.doctor.run import CHECKS, GPU_CHECKS, Check, run_checks
from paradraft.core.errors import UserError
from paradraft.inference.model import LanguageModel
from paradraft.kernels.cpu.backend import CBackend
from paradraft.kernels.cpu.decoder import CDecoder
from paradraft.rpc.shared_memory import SharedMemory
from paradraft.speculation.interface import NO_DRAFT, Draft
from support.processes import run_cli


def test_a_cpu_passes():
    result = run_cli("doctor", "--device=cpu")
    assert result.returncode == 0, result.stdout
    statuses = dict(re.findall(r"(?m)^(\S.*?) +(ok|skipped) ", result.stdout))
    passed = {name for name, status in statuses.items() if status == "ok"}
    assert passed >= {"Memory", "Kernels", "A drafted step", "IPC"}
    assert (statuses["NCCL"], len(statuses)) == ("skipped", len(CHECKS))


def crash(device):
    os._exit(9)


def test_a_crash_gets_advice_and_stops_no_check_but_a_missing_driver_does(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    checks = [Check("First", crash, "Reboot."), *GPU_CHECKS]
    assert not run_checks(checks, "cuda")
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("First FAILED its process ended with status 9 Reboot. Driver FAILED")
    assert printed.endswith("add `--device cpu`. The other checks need that.")


def with_rows_reversed(model, tokens, *arguments, forward=LanguageModel.forward):
    states, taps = forward(model, tokens, *arguments)
    return states.flip(0) if len(tokens) == 8 else states, taps


def with_no_context(decoder, context, spans, store=CDecoder.store_context):
    store(decoder, 0 * context, spans)


@pytest.mark.parametrize(
    ("check", "owner", "name", "broken", "cause"),
    [
        (serving.check_kernels, CBackend, "rms_norm", lambda *_: torch.relu, "off torch's"),
        (serving.check_kernels, CBackend, "sample", lambda _, x, __: x.argmax(1), "other tokens"),
        (serving.check_drafted_step, Draft, "cut", lambda *_: NO_DRAFT, "No draft"),
        (serving.check_drafted_step, LanguageModel, "forward", with_rows_reversed, "logprobs"),
        (serving.check_drafted_step, CDecoder, "store_context", with_no_context, "plain torch"),
        (serving.check_ipc, SharedMemory, "mark_written", lambda m: m._data.zero_(), "differ"),
    ],
)
def test_broken_code_fails_its_check(monkeypatch, check, owner, name, broken, cause):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(UserError, match=cause):
        check("cpu")


def test_an_old_or_full_card_is_named(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**34))
    with pytest.raises(UserError, match="cuda:0 is a Tesla T4, which has no bf16"):
        machine.check_cards("cuda")
    with pytest.raises(UserError, match=r"cuda:0 has 1\.0 of 16\.0 GiB free"):
        machine.check_memory("cuda")
