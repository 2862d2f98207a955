"""Percentiles, and the checks that decide a command's exit status."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loadtest.streams import Answer


class Check(NamedTuple):
    holds: bool
    finding: str


def percentile(values: Iterable[float | None], percent: float) -> float:
    """By nearest rank. Without a value it is NaN, which meets no objective."""
    ranked = sorted(value for value in values if value is not None)
    return ranked[math.ceil(len(ranked) * percent / 100) - 1] if ranked else math.nan


def spread(milliseconds: Sequence[float | None]) -> str:
    if all(value is None for value in milliseconds):
        return "none"
    median, high, highest = (percentile(milliseconds, percent) for percent in (50, 95, 100))
    return f"median {median:.1f} ms, p95 {high:.1f} ms, longest {highest:.1f} ms"


def print_times(answers: Sequence[Answer]) -> None:
    print(f"Time to first token: {spread([answer.first_token_ms for answer in answers])}")
    print(f"Time per output token: {spread([answer.per_token_ms for answer in answers])}")


def check_failures(answers: Sequence[Answer], allowed: int = 0) -> Check:
    errors = Counter(answer.error for answer in answers if answer.error)
    finding = f"{errors.total()} of {len(answers)} requests failed (at most {allowed})"
    commonest = [f"\n        {count} times {error}" for error, count in errors.most_common(5)]
    return Check(bool(answers) and errors.total() <= allowed, finding + "".join(commonest))


def conclude(checks: Sequence[Check]) -> int:
    """Prints the checks, and returns the exit status."""
    print()
    for check in checks:
        print(f"{'ok' if check.holds else 'FAILED':8}{check.finding}")
    return 0 if all(check.holds for check in checks) else 1
