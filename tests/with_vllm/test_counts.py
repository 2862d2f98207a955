"""What a step asks of a GPU does not grow with its batch. `make counts` prints the same."""

import pytest

from counts.meter import FIELDS, is_the_same
from counts.plugin_rig import plugin
from counts.rigs import Setup, drafter_process, native_engine
from paradraft.core.sampling import Sampling

BATCHES = (1, 8, 32, 128)
NUM_STEPS = 6


@pytest.fixture(scope="module")
def drafter():
    with drafter_process("dflash", is_timed=False) as drafter:
        yield drafter


def count(rig, setup, drafter):
    """The most that the verifier and the drafter ask."""
    with rig(setup, drafter.address) as step:
        for _ in range(3):  # until every prompt has reached the drafter
            step()
        drafter.take_counts()
        steps = [(step(), drafter.take_counts()) for _ in range(NUM_STEPS)]
    assert sum(own["tokens"] for own, _ in steps) > 1.5 * NUM_STEPS * setup.batch
    sides = zip(*steps, strict=True)
    return [{field: max(one[field] for one in side) for field in FIELDS} for side in sides]


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.7, top_p=0.9)], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize(("rig", "most_launches"), [(plugin, 10), (native_engine, 30)])
def test_a_step_and_its_round_ask_the_same_at_any_batch(drafter, rig, most_launches, sampling):
    alone, *others = (count(rig, Setup(n, context=40, sampling=sampling), drafter) for n in BATCHES)
    for other in others:
        assert all(map(is_the_same, alone, other)), (alone, other)
    verifier, round_ = alone
    assert 0 < verifier["launches"] <= most_launches
    assert (round_["launches"], round_["uploads"]) == (2, 1)  # the states' copy, and the graph
    for side in (verifier, round_):
        assert (side["waits"], side["downloads"], side["state bytes"]) == (1, 1, 0)


def test_states_that_do_cross_the_host_are_counted(drafter):
    verifier, _ = count(plugin, Setup(8, context=40, transport="auto"), drafter)
    assert verifier["waits"] > 1
    assert verifier["state bytes"] > 1000


def test_a_link_too_takes_one_wait_at_each_end_and_no_states_through_the_host(drafter):
    alone, many = (count(plugin, Setup(n, context=40, transport="nccl"), drafter) for n in (1, 128))
    assert all(map(is_the_same, alone, many)), (alone, many)
    assert [(side["waits"], side["state bytes"]) for side in many] == [(1, 0)] * 2
