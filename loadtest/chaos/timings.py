"""How long recoveries took, and what streams felt of a frozen drafter."""

import math
from collections.abc import Sequence
from itertools import pairwise

from loadtest.chaos.strikes import Strike
from loadtest.figures import Check
from loadtest.streams import Answer

TARGET_GAP_MS = 250
IN_FLIGHT_SECONDS = 0.25  # for the last piece that a verifier sent to arrive


def print_strikes(strikes: Sequence[Strike], answers: Sequence[Answer], start: float) -> None:
    print(f"\n{'At':>6}  {'Fault':16}{'Replica':9}{'Busy':6}{'Recovered in':>12}")
    for strike in strikes:
        name = f"{strike.fault.action} {strike.fault.subject}"
        row = f"{strike.began - start:4.0f} s  {name:16}{strike.worker.replica:<9}"
        row += f"{'yes' if strike.was_busy else 'no':6}{strike.recovered - strike.began:10.1f} s"
        if strike.worker.role == "drafter" and strike.fault.action != "kill":
            row += f"  {describe_gaps(_gaps_around(strike, strikes, answers))}"
        print(row)
    frozen = [s for s in strikes if s.worker.role == "drafter" and s.fault.action != "kill"]
    gaps = [gap for strike in frozen for gap in _gaps_around(strike, strikes, answers)]
    print(f"\nAround frozen drafters: {describe_gaps(gaps)}")
    print(f"The target is one delay for each, under {TARGET_GAP_MS} ms")


def gaps_of(answers: Sequence[Answer]) -> list[tuple[float, float]]:
    return [gap for answer in answers for gap in pairwise(answer.arrivals)]


def describe_gaps(gaps: Sequence[tuple[float, float]]) -> str:
    lengths = [1000 * (end - start) for start, end in gaps]
    if not lengths:
        return "no stream to measure"
    num_long = sum(length >= TARGET_GAP_MS for length in lengths)
    return f"longest gap {max(lengths):.0f} ms, {num_long} of {len(lengths)} over the target"


def check_drafter_recovery(strikes: Sequence[Strike], limit: float) -> Check:
    seconds = [strike.recovered - strike.began for strike in strikes if strike.is_drafter_kill]
    finding = f"killed drafters were available again in {', '.join(f'{s:.1f}' for s in seconds)} s"
    finding += f" (at most {limit:g})" if limit < math.inf else " (no limit)"
    return Check(bool(seconds) and max(seconds) <= limit and max(seconds) < math.inf, finding)


def _gaps_around(
    frozen: Strike, strikes: Sequence[Strike], answers: Sequence[Answer]
) -> list[tuple[float, float]]:
    """In all streams while it was frozen, but for gaps that a verifier's fault may explain."""
    of_verifiers = [strike for strike in strikes if strike.worker.role == "verifier"]
    return [
        (start, end)
        for start, end in gaps_of(answers)
        if start < frozen.released
        and end > frozen.began
        and not any(_may_explain(strike, start, end) for strike in of_verifiers)
    ]


def _may_explain(strike: Strike, start: float, end: float) -> bool:
    """A verifier holds up only those streams that were open when it was struck."""
    return start < strike.began + IN_FLIGHT_SECONDS and end > strike.began
