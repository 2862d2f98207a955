"""The size of a prompt's chunks, on simulated machines."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest

from paradraft.core.generation import Request
from paradraft.models import open_model
from paradraft.verifier.native import pace
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.native.sequence import SequenceState
from support.drafters import ScriptedDrafter, foresight
from support.models import generate, make_engine, random_tokens

# Seconds to read the weights, for a row, and for each key that a row sees.
MACHINES = {"laptop": (0.008, 0.0013, 4e-7), "slow": (0.2, 0.05, 3e-5), "gpu": (0.012, 1e-4, 1e-8)}
REQUEST = Request(prompt=random_tokens(random.Random(0), 96), max_tokens=40, ignore_eos=True)


def sequence_of(num_prompt_tokens, length):
    request = Request(prompt=[1] * num_prompt_tokens, max_tokens=10**6)
    return SequenceState(0, request, frozenset(), tokens=[1] * length)


def read_long_prompt(smollm, machine, num_streams, gap_seconds=None):
    """The seconds of a step without it, and of each step with it."""
    reading, per_row, per_key = MACHINES[machine]
    found = pace.Pace(open_model(str(smollm)).spec, 3 * reading, gap_seconds)  # a disturbed timing
    streams, prompt = [Chunk(sequence_of(9, 200), 199, 200)] * num_streams, sequence_of(8000, 8000)

    def run(chunks):
        work = sum(one.num_rows * (per_row + per_key * one.end) for one in chunks)
        found.observe(chunks, seconds := max(reading, work))
        return seconds

    usual, steps, start = run(streams), [], 0
    while start < 8000:
        end = min(8000, start + found.allow(streams).count_rows(start))
        steps.append(run([*streams, Chunk(prompt, start, end)]))
        start = end
    return usual, steps


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("num_streams", [1, 16])
def test_gaps_stay_near_their_bound_as_the_prompt_grows(smollm, machine, num_streams):
    usual, steps = read_long_prompt(smollm, machine, num_streams)
    assert max(steps[3:]) < 8 * usual
    assert min(steps[3:-1]) > 3 * usual


def test_the_flag_sets_the_bound_but_cannot_stop_a_prompt(smollm):
    _, steps = read_long_prompt(smollm, "laptop", 1, gap_seconds=0.3)
    assert steps[1:-1] == pytest.approx([0.3] * (len(steps) - 2), rel=0.15)
    assert len(read_long_prompt(smollm, "slow", 1, gap_seconds=0.001)[1]) == 8000 / pace.MIN_ROWS


@pytest.mark.parametrize(("machine", "seconds"), [("laptop", 0.4), ("slow", 2.4)])
def test_alone_a_prompt_takes_longer_steps_that_still_let_a_newcomer_in(smollm, machine, seconds):
    _, steps = read_long_prompt(smollm, machine, 0)
    assert steps[1:-1] == pytest.approx([seconds] * (len(steps) - 2), rel=0.2)


def test_a_slow_pace_changes_no_text_and_cuts_no_draft(tiny_model, monkeypatch):
    requests = [replace(REQUEST, prompt=REQUEST.prompt[n:]) for n in range(4)]
    texts = generate(make_engine(tiny_model), requests)

    def run(**settings):
        engine = make_engine(tiny_model, **settings)
        whole = [[*one.prompt, *text] for one, text in zip(requests, texts, strict=True)]
        engine.driver.install(ScriptedDrafter(foresight(whole)), False, fixed_length=4)
        with patch.object(engine, "step", wraps=engine.step) as step:
            assert generate(engine, requests) == texts
        return engine.stats.accepted_by_source["model"], step.call_count

    usual, num_steps = run()
    monkeypatch.setattr(pace, "MAX_IDLE_SECONDS", 1e-9)
    accepted, more_steps = run(max_token_gap_ms=None)
    assert accepted >= usual > 100
    assert more_steps > 3 * num_steps
