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
    "Without loops",
]
_STAGES = {
    "matmuls": "Matmuls",
    "attention": "Attention",
    "head": "Head",
    "sampling": "Sampling",
    "python": "Python",
    "hop": "Hop",
    "draft_pass": "Draft pass",
}


def title_of(name: str, results: Sequence[Result]) -> str:
    first = results[0]
    return f"{name}: {first.num_prompts} prompts, {first.num_prompts_without_loops} without loops"


def format_table(results: Sequence[Result]) -> str:
    table = align([_HEADINGS, *(_cells(result, results[0]) for result in results)])
    if not (timed := [result for result in results if result.step_ms_by_stage]):
        return table
    headings = ["Milliseconds a step", *_STAGES.values(), "In all", "Gateway", "Floor"]
    return f"{table}\n\n{align([headings, *map(_step_cells, timed)])}"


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
    return align([["Users", "Endpoint", "Tokens/s", "Per user", "Speed-up", "Equal texts"], *rows])


def format_round_times(round_times: RoundTimes) -> str:
    headings = ["Drafts", *map(str, next(iter(round_times.values())))]
    rows = [[name, *(f"{ms:.2f}" for ms in times.values())] for name, times in round_times.items()]
    return align([headings, *rows])


def align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(result: Result, first: Result) -> list[str]:
    calm, calm_first = (one.tokens_per_second_without_loops for one in (result, first))
    return [
        result.name,
        f"{result.tokens_per_second:.1f}",
        f"{result.speed_up:.2f}x",
        f"{result.decode_tokens_per_second:.1f}" if result.decode_tokens_per_second else "",
        f"{result.median_first_token_ms:.0f} ms",
        f"{result.accepted_length:.2f}" if result.accepted_length else "",
        " ".join(f"{share:.0%}" for share in result.acceptance_by_position),
        f"{result.num_equal_texts} of {result.num_prompts}",
        f"{calm:.1f}, {calm / calm_first:.2f}x" if calm and calm_first else "",
    ]


def _step_cells(result: Result) -> list[str]:
    stages = [result.step_ms_by_stage.get(stage, 0) for stage in _STAGES]
    figures = *stages, sum(stages), result.gateway_ms, result.floor_ms
    return [result.name, *("" if ms is None else f"{ms:.2f}" for ms in figures)]
