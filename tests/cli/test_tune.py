"""Choosing a drafter: by default, and with `paradraft tune`."""

import json
import math
import re
import shutil

import pytest

from paradraft.bench.trial import Trial
from paradraft.cli.trials import Tried
from paradraft.core.errors import UserError
from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.learning.folder import Folder
from paradraft.runtime import default_drafter as defaults
from support.learning import SOME_EVIDENCE
from support.processes import ADMIN_KEY, parse, run_cli, run_here, serving

GIB = 2**30


@pytest.fixture
def large(smollm, tmp_path):
    """The files of SmolLM2-1.7B, but for its weights."""
    shutil.copytree(smollm, folder := tmp_path / "large", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("flags", "has_sibling", "free", "source", "reason"),
    [
        ([], True, 16, DEFAULT_MODEL, "is downloaded"),
        (["--quantization=q4_0"], True, 16, DEFAULT_MODEL, "is downloaded"),
        ([], False, 16, "self", "fits in memory"),
        ([], False, 8, "lookup", "with self it would take 9.6 GiB, and 8.0 are free"),
        (["--replicas=3"], False, 16, "lookup", "it would take 28"),
        (["--quantization=q8_0"], False, 16, "lookup", "without a download"),
        (["--device=cuda"], True, 16, "lookup", "tune"),
        (["--engine=vllm"], True, 16, "lookup", "tune"),
        (["--kernels=torch"], False, 16, "lookup", "tune"),
        (["--learn=nowhere"], True, 16, "lookup", "--learn"),
    ],
)
def test_the_default_is_the_best_at_hand(
    large, monkeypatch, flags, has_sibling, free, source, reason
):
    monkeypatch.setattr(defaults, "count_free_bytes", lambda: free * GIB)
    monkeypatch.setattr(defaults, "time_rows_over_one", lambda *_: 1.4)
    if not has_sibling:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(large))
    chosen = defaults.default_drafter(parse("serve", large, *flags))
    assert chosen.source == source
    assert reason in chosen.reason


@pytest.mark.parametrize(("limit", "source"), [(math.inf, "self"), (0, "lookup")])
def test_the_copy_is_the_default_only_on_a_cpu_with_arithmetic_to_spare(
    large, monkeypatch, limit, source
):
    monkeypatch.setattr(defaults, "count_free_bytes", lambda: 16 * GIB)
    monkeypatch.setattr(defaults, "MAX_COST_FOR_SELF", limit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(large))
    chosen = defaults.default_drafter(parse("serve", large))
    assert chosen.source == source
    assert bool(re.search(r"6 rows take \d+\.\d times one", chosen.reason)) == (source == "lookup")
    assert defaults.default_drafter(parse("serve", large, "--no-lookup")).source == "self"


def test_a_dry_run_counts_the_copy(large, capsys):
    run_here("serve", large, "--drafter=self", "--dry-run")
    assert re.search(r"The drafter's weights +1\.[12]\n", printed := capsys.readouterr().out)
    assert "Hidden states" not in printed


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_folder_keeps_what_it_learned_whatever_the_default_is_now(tmp_path, is_gone):
    folder, first = (
        Folder.prepare(tmp_path / "learned"),
        str(tmp_path / "gone") if is_gone else "lookup",
    )
    with folder.edit() as ledger:
        ledger.started_with = ledger.serving = first
        ledger.promote(SOME_EVIDENCE, 0, 0)
    chosen = defaults.default_drafter(parse("serve", "--learn", folder.path))
    assert chosen.source == (folder.source_of(1) if is_gone else first)


def test_tune_times_each_drafter_and_its_config_serves(tiny_model, tmp_path):
    flags = "--max-tokens", 24, "--minutes", 0.001, "--threads", 1, "--drafter", "bundled"
    result = run_cli("tune", tiny_model, *flags, cwd=tmp_path)
    rows = re.findall(r"^\| (\S+) +\| [\d.]+ +\| [\d.]+x +\| ([\d.]*)", result.stdout, re.M)
    assert [name for name, _ in rows] == ["none", "lookup", "self"], result.stderr
    assert 0.1 < float(rows[1][1]) < float(rows[2][1])
    assert re.search("bundled is left out: .* does not fit", result.stdout)
    settings = parse("serve", "--config", tmp_path / "paradraft.yaml")
    assert (settings.model, settings.threads) == (str(tiny_model), 1)
    assert f"The best is {settings.drafter}." in result.stdout
    with pytest.raises(UserError, match="already exists"):
        run_here("tune", tiny_model, "--out", tmp_path / "paradraft.yaml")


@pytest.mark.parametrize(
    ("speed_ups", "winner"), [((1.2, 1.7), "self"), ((1.2, 1.22), "lookup"), ((0.9, 0.8), "none")]
)
def test_more_memory_must_buy_more_speed(large, tmp_path, monkeypatch, capsys, speed_ups, winner):
    pairs = enumerate(zip(["lookup", "self"], speed_ups, strict=True), 1)
    tried = [Tried(name, Trial(3, 10 * gain, 10), size * GIB) for size, (name, gain) in pairs]
    monkeypatch.setattr("paradraft.cli.trials.try_drafters", lambda *_: tried)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(large))
    run_here("tune", large, "--out", out := tmp_path / "best.yaml")
    assert parse("serve", "--config", out).drafter == winner
    assert f"may be faster: --drafter {DEFAULT_MODEL}" in capsys.readouterr().out


def test_a_real_model_drafts_for_itself_and_is_swapped_for_a_network_and_back(smollm):
    flags = ["--no-lookup", "--num-speculative-tokens=4", "--draft-timeout-ms=5000"]
    question = "A farm has 12 cows and 3 times as many hens. How many animals are there?"
    with serving("--drafter=self", "--admin-key", ADMIN_KEY, *flags) as server:
        for source, sampling in [
            ("self", {}),
            ("bundled", {}),
            (str(smollm), {"temperature": 0.7}),
        ]:
            if source != "self":
                assert server.admin("drafter", source=source).status_code == 200
            before, fields = server.accepted(), {"seed": 1, "max_tokens": 32, **sampling}
            text = server.answer(question, **fields, extra={"cache_salt": source[-9:]})
            assert text == server.answer(question, speculation=False, **fields)
            assert server.accepted() - before > 10
