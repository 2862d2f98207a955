"""The first figures for a step's cost, on a machine whose timings are scripted."""

import pytest

from paradraft.core.generation import Request
from paradraft.speculation.control.costs import Load
from paradraft.verifier.native import profile
from support.models import generate, make_engine


@pytest.mark.parametrize(
    ("later_delay", "has_served", "expected"),
    [(0, False, 0.03), (0.025, False, 0.06), (0, True, 0.06)],
    ids=["the drafter has loaded", "little has changed", "the cache is in use"],
)
def test_steps_are_timed_again_if_a_loading_drafter_slowed_them(
    tiny_model, monkeypatch, later_delay, has_served, expected
):
    engine, delays = make_engine(tiny_model), [0.03]
    monkeypatch.setattr(profile, "time_step", lambda _, rows: 0.02 + 0.01 * rows + delays[-1])
    engine.driver.install(None, use_lookup=True)
    if has_served:
        generate(engine, [Request(prompt=[1, 2, 3], max_tokens=1)])
        monkeypatch.setattr(profile, "time_step", lambda *_: pytest.fail("It overwrites blocks."))
    delays.append(later_delay)
    engine.driver.install(None, use_lookup=True)
    assert engine._step_costs.predict(Load(1, 1, 0)) == pytest.approx(expected, rel=0.05)
