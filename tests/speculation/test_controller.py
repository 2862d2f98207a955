"""The length controller on simulated machines, where time is arithmetic."""

import math
import random
import subprocess
import sys
from itertools import accumulate, product
from operator import mul
from statistics import fmean

import pytest

from paradraft.speculation.control.answer_lengths import AnswerLengths
from paradraft.speculation.control.budget import ByToken
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import Load, RoundCosts, StepCosts
from paradraft.speculation.control.forecast import Forecast, Offer
from paradraft.speculation.control.policy import Drafting, FixedLength, Plan, Step, Tally
from paradraft.speculation.sources.context_sync import MIN_ROWS_AFTER_A_GAP

BLOCK = 6
LOADS = [1, 2, 4, 8, 16, 32]
MACHINES = {  # seconds, by rows
    "cpu": lambda rows: max(0.008 + 0.0002 * rows, 0.0015 * rows),
    "tiled": lambda rows: 0.002 + 0.006 * math.ceil(rows / 8),
    "busy": lambda rows: max(0.010, 0.004 * rows),
    "gpu": lambda rows: 0.010 + 0.00006 * max(0, rows - 64),
}


class Simulation:
    def __init__(self, machine="cpu", policy=None, profile=None):
        self.step_seconds = MACHINES[machine]
        self.round_seconds = lambda size, length: 0.002 + 0.00005 * size * length
        self.chance = lambda: self.rng.betavariate(2, 1)
        self.claim = lambda chance: chance
        self.rng = random.Random(0)
        sizes = [*range(1, 18), 24, 25, 32, 33, 48, 64, 128, 256]
        first_figures = {rows: (profile or self.step_seconds)(rows) for rows in sizes}
        self.policy = policy or LengthController(StepCosts(first_figures))
        self.num_drafted = self.backlog = 0
        self.load, self.lookup_seconds, self.num_states = None, 0.00002, MIN_ROWS_AFTER_A_GAP
        self.gives_up = self.was_skipped = False

    def run(self, num_users, seconds=60):
        """Tokens a second."""
        self.num_drafted = tokens = elapsed = 0
        while elapsed < seconds:
            step_tokens, step_seconds = self.step(Load(num_users, num_users, 0))
            tokens, elapsed = tokens + step_tokens, elapsed + step_seconds
        return tokens / elapsed

    def speed_up(self, num_users, seconds=60):
        return self.run(num_users, seconds) * self.step_seconds(num_users) / num_users

    def step(self, load):
        is_unplanned, self.load = self.was_skipped and load == self.load, load
        plan = Plan() if is_unplanned else self.policy.plan(load, BLOCK)
        size = 0 if not plan.round_length else 1 if plan.is_probe else load.num_drafting
        size *= self.num_states >= MIN_ROWS_AFTER_A_GAP
        self.num_states = self.num_states + 1 if self.policy.wants_states else 0
        chances = [[self.chance() for _ in range(plan.round_length)] for _ in range(size)]
        survivals = [list(accumulate(row, mul)) for row in chances]
        claims = [list(accumulate(map(self.claim, row), mul)) for row in chances]
        length = plan.round_length
        if self.gives_up and size:
            length = 1 + max(sum(one >= plan.give_up_below for one in row[:-1]) for row in claims)
            claims = [row[:length] for row in claims]
        lengths = self.policy.choose_lengths(claims, may_look_ahead=True)
        round_ = self.round_seconds(size, length) if size else 0
        futile_lookups = self.lookup_seconds * load.num_drafting if plan.lookup_length else 0
        drafting = futile_lookups + round_ + 0.00003 * size * self.backlog
        self.backlog = 0 if size == load.num_drafting else min(256, self.backlog + 1)
        offers = [Offer(claim, [], length) for claim in claims]
        passes = size and round_ - self.round_seconds(size, 0)
        self.policy.observe_drafting(Drafting(drafting, round_, offers, pass_seconds=passes))
        self.num_drafted += size

        accepted = 0
        for survival, length in zip(survivals, lengths, strict=True):
            luck = self.rng.random()
            accepted += sum(luck < chance for chance in survival[:length])
        seconds = self.step_seconds(load.num_sequences + sum(lengths)) * self.rng.uniform(0.9, 1.1)
        is_idle = not (plan.round_length or plan.lookup_length)
        self.was_skipped = is_idle and self.policy.try_skip_step(load.num_sequences)
        if not self.was_skipped:
            self.policy.observe_step(Step(load, Tally(sum(lengths), accepted), Tally(), seconds))
        return load.num_sequences + accepted, seconds + drafting


def test_it_needs_no_tensors():
    code = "import sys, paradraft.speculation.control.controller; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_lengths_give_more_tokens_a_second(seed):
    rng = random.Random(seed)
    survivals = [list(accumulate([rng.random() ** 0.3 for _ in range(3)], mul)) for _ in range(4)]
    seconds = list(accumulate([5, *(rng.choice([0, 0.2, 3]) for _ in range(12))]))

    def rate(lengths):
        gain = sum(sum(row[:length]) for row, length in zip(survivals, lengths, strict=True))
        return (6 + gain) / seconds[sum(lengths)]

    budget, _ = ByToken().best_budget(survivals, 6, seconds.__getitem__)
    best = max(map(rate, product(range(4), repeat=4)))
    assert rate(ByToken().share_out(survivals, budget)) == pytest.approx(best)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("num_users", LOADS)
def test_it_keeps_up_with_plain_decoding_and_the_best_fixed_length(machine, num_users):
    fixed = [Simulation(machine, FixedLength(n)).speed_up(num_users, 15) for n in (1, 2, 4, BLOCK)]
    assert Simulation(machine).speed_up(num_users, 30) > 0.96 * max(1, *fixed)


@pytest.mark.parametrize("num_users", LOADS)
def test_a_useless_drafter_is_only_probed(num_users):
    simulation = Simulation()
    simulation.chance = lambda: 0.01
    assert simulation.speed_up(num_users) > 0.97
    assert simulation.policy.pause_reason == "low_acceptance"
    simulation.run(num_users)
    assert 0 < simulation.num_drafted < 300


@pytest.mark.parametrize("seed", range(5))
def test_a_modest_drafter_is_not_paused_before_its_confidences_are_calibrated(seed):
    simulation = Simulation()
    simulation.rng.seed(seed)
    simulation.chance = lambda: simulation.rng.uniform(0.25, 0.55)
    simulation.claim = lambda chance: chance * min(1, 0.4 + simulation.num_drafted / 150)
    assert simulation.speed_up(1, seconds=10) > 1.15


def test_drafting_stops_under_a_burst_and_is_back_within_two_seconds():
    simulation = Simulation()
    usual = simulation.speed_up(1)
    assert simulation.policy.speed_up == pytest.approx(usual, rel=0.1)
    assert usual > 1.5

    assert simulation.speed_up(32) > 0.97
    assert simulation.num_drafted < 300
    assert simulation.policy.pause_reason == "load"
    assert simulation.policy.speed_up == pytest.approx(1, abs=0.03)

    after_bursts = []  # luck moves five seconds' speed by several percent
    for _ in range(5):
        simulation.run(1, seconds=2)
        assert simulation.policy.pause_reason is None
        after_bursts.append(simulation.speed_up(1, seconds=5))
        simulation.run(32, seconds=20)
    assert fmean(after_bursts) > 0.95 * usual


def test_a_debt_from_a_burst_does_not_outlive_it():
    simulation = Simulation("gpu")
    simulation.run(8, seconds=5)
    usual, simulation.round_seconds = simulation.round_seconds, lambda *_: 0.25
    simulation.run(8, seconds=10)
    assert simulation.policy.pause_reason == "slow_drafter"
    simulation.round_seconds = usual
    assert simulation.speed_up(1, seconds=2) > 1.5


@pytest.mark.parametrize(("machine", "lookup"), [("cpu", 0.00002), ("gpu", 0), ("gpu", 0.002)])
@pytest.mark.parametrize("seconds", [0.3, 20])
def test_after_a_stall_drafting_is_back_within_a_few_steps_each_time(seconds, machine, lookup):
    simulation, load = Simulation(machine), Load(1, 1, 0)
    simulation.lookup_seconds = lookup
    usual = simulation.round_seconds
    for _ in range(6):
        simulation.run(1, seconds=3)
        simulation.round_seconds = lambda *_: seconds
        simulation.step(load)
        assert simulation.policy.pause_reason == "slow_drafter"
        simulation.round_seconds = usual
        for _ in range(5):
            simulation.step(load)
        assert simulation.policy.pause_reason is None


def test_rounds_wait_out_a_dip_in_the_load_but_not_for_long():
    simulation = Simulation()
    simulation.run(32, seconds=20)
    assert not simulation.policy.wants_states
    plans = []
    for _ in range(12):
        simulation.step(Load(1, 1, 0))
        plans.append(simulation.policy.pause_reason)
        assert simulation.policy.wants_states
    assert plans == ["load"] * 8 + [None] * 4


def test_beside_a_prompt_no_draft_row_is_free():
    def count_rows(has_prompts):
        policy = Simulation().policy
        policy.plan(Load(1, 1, 0, has_prompts), BLOCK)
        return policy.choose_lengths([[0.9, 0.15, 0.1]], may_look_ahead=True)

    assert (count_rows(False), count_rows(True)) == ([3], [1])


def test_under_a_lasting_load_states_and_probes_are_wanted_only_now_and_then():
    simulation, wanted, probed_blindly = Simulation(), [], 0
    for _ in range(2600):
        simulation.num_drafted = 0
        simulation.step(Load(32, 32, 0))
        wanted.append(simulation.policy.wants_states)
        probed_blindly += simulation.num_drafted and not wanted[-1]
    assert all(wanted[:250])
    assert (sum(wanted[300:2000]), probed_blindly) == (0, 0)
    assert any(wanted[2000:])


@pytest.mark.parametrize(("round_seconds", "fewest_probes"), [(0.002, 60), (0.02, 7)])
def test_a_useless_drafter_gets_states_only_ahead_of_its_probes(round_seconds, fewest_probes):
    simulation, wanted = Simulation(), []
    simulation.chance, simulation.round_seconds = lambda: 0.01, lambda *_: round_seconds
    simulation.run(1, seconds=1)
    assert simulation.policy.pause_reason
    assert simulation.num_states > 80  # a short pause loses none
    simulation.run(1)
    simulation.num_drafted = 0
    for _ in range(3000):
        wanted.append(simulation.policy.wants_states)
        simulation.step(Load(1, 1, 0))
    assert simulation.num_drafted >= fewest_probes
    assert fmean(wanted) < 0.2 if round_seconds > 0.01 else fmean(wanted) > 0.9


def test_steps_that_draft_nothing_are_mostly_skipped_but_not_when_the_batch_changes():
    simulation, skipped = Simulation(), []
    simulation.run(32, seconds=20)
    for _ in range(1000):
        simulation.step(Load(32, 32, 0))
        skipped.append(simulation.was_skipped)
        assert not simulation.policy.try_skip_step(31)
    assert 0.75 < fmean(skipped) < 0.9


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("lookup_seconds", [0.00002, 0.0005])
def test_drafting_resumes_when_the_text_becomes_predictable(lookup_seconds, stalls):
    simulation = Simulation()
    simulation.lookup_seconds = lookup_seconds
    usual, simulation.chance = simulation.chance, lambda: 0.01
    simulation.run(1)
    if stalls:  # in one probe
        simulation.round_seconds, quick = lambda *_: 0.3, simulation.round_seconds
        while simulation.step(Load(1, 1, 0))[1] < 0.3:
            pass
        simulation.round_seconds = quick
    simulation.chance = usual
    simulation.run(1, seconds=2)
    assert simulation.speed_up(1, seconds=5) > 1.5


@pytest.mark.parametrize("share_slow", [1, 0.1])
def test_a_slow_drafter_is_dropped_and_taken_back(share_slow):
    simulation = Simulation()
    usual = simulation.round_seconds
    simulation.round_seconds = lambda *_: 0.2 if simulation.rng.random() < share_slow else 0.002
    assert simulation.speed_up(1, seconds=200) > 0.98
    assert simulation.policy.pause_reason == "slow_drafter"
    simulation.round_seconds = usual
    simulation.run(1, seconds=30)
    assert simulation.speed_up(1) > 1.5


@pytest.mark.parametrize("seed", range(3))
def test_a_drafter_that_pays_for_each_token_gets_shorter_rounds(seed):
    def sequential(policy=None):
        simulation = Simulation("gpu", policy)
        simulation.rng.seed(seed)
        simulation.round_seconds = lambda _, length: 0.003 * length
        simulation.run(1, seconds=10)
        return simulation.speed_up(1)

    best = max(sequential(FixedLength(length)) for length in (1, 2, 3))
    assert sequential() > 0.97 * best > 1.1 * sequential(FixedLength(BLOCK))


@pytest.mark.parametrize(("reading_seconds", "goes_on"), [(0.3, True), (3, False)])
def test_reading_a_prompt_is_paid_off_over_its_answer(reading_seconds, goes_on):
    simulation, load = Simulation(), Load(1, 1, 0)
    observe, pauses = simulation.policy.observe_drafting, set()
    for step in range(400):
        reading = 0 if step % 80 else reading_seconds  # 36 plain steps, or 360
        simulation.policy.observe_drafting = lambda drafting, reading=reading: observe(
            drafting._replace(seconds=drafting.seconds + reading, reading_seconds=reading)
        )
        simulation.step(load)
        pauses.add(simulation.policy.pause_reason)
    assert (pauses == {None}) == goes_on


@pytest.mark.parametrize(
    ("machine", "pass_seconds", "low", "high"),
    [("gpu", 1e-4, 0.15, 0.15), ("gpu", 3e-3, 0.5, 0.6), ("busy", 1e-4, 0.3, 0.4)],
)
def test_a_drafter_gives_up_sooner_where_passes_or_rows_are_costly(
    machine, pass_seconds, low, high
):
    policy, load = Simulation(machine).policy, Load(1, 1, 0)
    policy.plan(load, BLOCK)
    policy.observe_drafting(Drafting(offers=[Offer([0.9], [], 2)], pass_seconds=2 * pass_seconds))
    assert low <= policy.plan(load, BLOCK).give_up_below <= high


def test_drafts_that_gave_up_are_not_charged_for_a_whole_round():
    def rate(offer):
        forecast = Forecast(StepCosts({1: 0.01, 64: 0.01}), RoundCosts(0.01), ByToken())
        forecast.remember(0, [offer] * 12, BLOCK, BLOCK)
        return [forecast.tokens_per_second(Load(1, 1, 0), length) for length in (2, BLOCK)]

    short, long = rate(Offer([0.9, 0.3], [], 2))
    assert long == short
    short, long = rate(Offer([0.9, 0.3], [], BLOCK))
    assert long < 0.9 * short


def test_a_probe_that_must_read_goes_on_until_it_has_evidence():
    simulation, load = Simulation(), Load(1, 1, 0)
    simulation.chance = lambda: 0.01
    simulation.run(1)
    policy, readings, probes = simulation.policy, [0.1, 0.1, 0.1], []
    while not probes or probes[-1]:
        if (is_probe := policy.plan(load, BLOCK).is_probe) or probes:
            probes.append(is_probe)
        reading = readings.pop() if is_probe and readings else 0
        policy.observe_drafting(Drafting(reading, reading_seconds=reading))
        policy.observe_step(Step(load, Tally(), Tally(), None))
    assert sum(probes) == 3 + 12


def test_short_answers_are_not_expected_to_go_on_until_one_does():
    lengths = AnswerLengths()
    for _ in range(40):
        lengths.add(3)
    assert lengths.expect_after(1) < 10 < 100 < lengths.expect_after(3) < lengths.expect_after(900)


def test_first_figures_that_are_wrong_are_corrected_by_serving():
    informed = Simulation("cpu").speed_up(2)
    misled = Simulation("cpu", profile=MACHINES["gpu"])
    assert misled.speed_up(2, seconds=0.5) < 0.9 * informed
    misled.run(2)
    assert misled.speed_up(2) > 0.95 * informed


@pytest.mark.parametrize("num_users", [1, 2, 4])
def test_a_chain_that_gives_up_is_no_slower_and_for_one_user_faster(num_users):
    def speed_up(gives_up):
        simulation = Simulation()
        simulation.round_seconds = lambda size, length: (
            0.001 + 0.0004 * length + 0.00005 * size * length
        )
        simulation.gives_up = gives_up
        return simulation.speed_up(num_users, 120)

    assert speed_up(True) > (1.01 if num_users == 1 else 0.99) * speed_up(False)


@pytest.mark.parametrize("num_rows", [0, 1, 5, 30, 500])
def test_a_step_that_takes_as_long_as_predicted_teaches_nothing(num_rows):
    costs = StepCosts({1: 1, 4: 1.1, 16: 2, 64: 7}, per_key=1e-4, per_row_and_key=1e-5)
    predicted = costs.predict(load := Load(3, 3, 200), num_rows)
    for _ in range(16):
        costs.learn(load, num_rows, predicted)
    assert costs.predict(load, num_rows) == pytest.approx(predicted)
