"""Results as tables, which are also Markdown."""

from collections.abc import Sequence

from paradraft.bench.comparison import Result
from paradraft.bench.sweep import Point

RoundTimes = dict[str, dict[int, float]]  # milliseconds, by drafter and number of drafts

_HEADINGS = [
    "Endpoint",
    "Tokens/s",
    "Speed-up",
    "Decoding/s",
    "First token",
    "Accepted length",
    "By position",
    "Equal texts",
]


def format_table(results: Sequence[Result]) -> str:
    return _align([_HEADINGS, *map(_cells, results)])


def format_sweep(points: Sequence[Point]) -> str:
    rows = [
        [
            str(point.concurrency),
            point.name,
            f"{point.tokens_per_second:.1f}",
            f"{point.tokens_per_second_per_user:.1f}",
            f"{point.speed_up:.2f}x",
            f"{point.num_equal_texts} of {point.num_requests}",
        ]
        for point in points
    ]
    return _align([["Users", "Endpoint", "Tokens/s", "Per user", "Speed-up", "Equal texts"], *rows])


def format_round_times(round_times: RoundTimes) -> str:
    headings = ["Drafts", *map(str, next(iter(round_times.values())))]
    rows = [[name, *(f"{ms:.2f}" for ms in times.values())] for name, times in round_times.items()]
    return _align([headings, *rows])


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(result: Result) -> list[str]:
    return [
        result.name,
        f"{result.tokens_per_second:.1f}",
        f"{result.speed_up:.2f}x",
        f"{result.decode_tokens_per_second:.1f}" if result.decode_tokens_per_second else "",
        f"{result.median_first_token_ms:.0f} ms",
        f"{result.accepted_length:.2f}" if result.accepted_length else "",
        " ".join(f"{share:.0%}" for share in result.acceptance_by_position),
        f"{result.num_equal_texts} of {result.num_prompts}",
    ]
