"""The load and chaos commands, as `make` runs them. Their figures are not held to a speed."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import serving

ROOT = Path(__file__).parents[2]
EASY = ["--max-ttft-ms", 600_000, "--max-tpot-ms", 600_000]


def run(module, out, *arguments):
    command = [sys.executable, "-m", module, "--out", out, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = process.communicate()[0]
        finally:
            process.terminate()  # which, unlike a kill, lets it stop its server
    print(printed)
    return process.returncode, printed


@pytest.mark.timeout(600)
def test_one_fault_of_each_kind_harms_no_request(smollm, tmp_path):
    status, printed = run("loadtest.chaos", tmp_path, "--short")
    assert status == 0, (tmp_path / "server.log").read_text()[-8000:]
    assert "9 of 9 faults were injected" in printed
    assert re.search(r" 0 of [1-9]\d* texts differ", printed)


def test_a_load_test_starts_a_server_and_reports_on_it(smollm, tmp_path):
    flags = ["--shape", "burst", "--seconds", 5, *EASY, "--", "--no-ray", "--drafter", "lookup"]
    status, _ = run("loadtest", tmp_path, *flags)
    assert status == 0
    with (tmp_path / "stats.csv").open() as file:
        counts = {row["Name"]: int(row["Request Count"]) for row in csv.DictReader(file)}
    assert counts["first token"] == counts["whole answer"] + counts.get("hung up", 0)
    assert counts["per output token"] > 0
    assert "per output token" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def small_server(smollm):
    with serving("--drafter", "lookup", "--max-concurrent-requests", 2) as server:
        yield server
        server.process.terminate()
        server.process.wait()


def test_an_impossible_objective_fails_the_load_test(small_server, tmp_path):
    flags = ["--url", small_server.url, "--users", 1, "--seconds", 1, *EASY, "--max-ttft-ms", 1]
    status, printed = run("loadtest", tmp_path, *flags)
    assert status == 1
    assert re.findall(r"FAILED +(.*) is", printed) == ["p95 time to first token"]


def test_refusals_fail_the_load_test(small_server, tmp_path):
    status, printed = run("loadtest", tmp_path, "--url", small_server.url, "--seconds", 1, *EASY)
    assert status == 1
    assert re.search(r"FAILED +[1-9]\d* of \d+ requests failed", printed)


def test_only_an_overloaded_server_refuses(small_server, tmp_path):
    flags = ["--url", small_server.url, "--capacity", 2, "--seconds", 2]
    status, printed = run("loadtest.overload", tmp_path, *flags)
    assert status == 0
    calm, crowded = map(int, re.findall(r"admitted, (\d+) refused", printed))
    assert crowded > calm == 0
