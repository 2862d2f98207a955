"""Results as a table, which is also Markdown."""

from collections.abc import Sequence

from paradraft.bench.comparison import Result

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
    rows = [_HEADINGS, *map(_cells, results)]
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
