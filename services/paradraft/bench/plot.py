"""Results as a picture."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from math import nan
from pathlib import Path
from typing import TYPE_CHECKING

from paradraft.bench.comparison import Result
from paradraft.bench.report import RoundTimes
from paradraft.bench.sweep import Point
from paradraft.core.errors import UserError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Tables = Sequence[tuple[str, list[Result]]]  # by the name of the prompts

_SUFFIXES = (".png", ".svg", ".pdf")
_MARKERS = "os^Dv<>"
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def check_target(path: Path) -> None:
    """Before the measuring, which is long."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--plot takes a file that ends in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: there is no folder {path.parent}.")
    if find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib: `pip install matplotlib`.")


def draw(path: Path, tables: Tables, round_times: RoundTimes) -> None:
    from matplotlib import style
    from matplotlib.figure import Figure

    first_set, first_results = tables[0]
    names = [result.name for result in first_results]
    with style.context(_STYLE):
        figure = Figure(figsize=(10, 7), layout="constrained")
        (speed, length), (position, cost) = figure.subplots(2, 2)
        _draw_bars(speed, tables, lambda result: result.speed_up)
        speed.set(title=f"Speed over {names[0]}")
        # Another server may speculate without saying so, and then has no bar.
        _draw_bars(length, tables, lambda result: result.accepted_length or nan)
        length.set(title="Accepted length", ylabel="Tokens a step")

        shares = {
            result.name: {
                at: 100 * share for at, share in enumerate(result.acceptance_by_position, 1)
            }
            for result in first_results
        }
        _draw_lines(position, names, shares)
        position.set(
            title=f"Acceptance by position, {first_set}", xlabel="Position", ylabel="% of rounds"
        )
        _draw_round_times(cost, names, round_times)
        cost.set_visible(bool(round_times))
        figure.legend(speed.containers, names, loc="outside upper center", ncols=5, frameon=False)
        figure.savefig(path)


def draw_round_times(path: Path, round_times: RoundTimes) -> None:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(_STYLE):
        figure = Figure(figsize=(7, 4), layout="constrained")
        _draw_round_times(axes := figure.subplots(), [*round_times], round_times)
        axes.legend(axes.lines, round_times, frameon=False)
        figure.savefig(path)


def draw_sweeps(path: Path, sweeps: Sequence[tuple[str, list[Point]]]) -> None:
    from matplotlib import style
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(point.name for point in sweeps[0][1]))
    with style.context(_STYLE):
        figure = Figure(figsize=(10, 4.5 * len(sweeps)), layout="constrained")
        rows = figure.subplots(len(sweeps), 2, squeeze=False)
        for (title, points), (trade, gain) in zip(sweeps, rows, strict=True):
            for index, name in enumerate(names):
                own = [point for point in points if point.name == name]
                look = {"marker": _MARKERS[index % len(_MARKERS)], "color": _colour(index)}
                totals = [point.tokens_per_second for point in own]
                trade.plot(totals, [point.tokens_per_second_per_user for point in own], **look)
                loads = [str(point.concurrency) for point in own]
                gain.plot(loads, [point.speed_up for point in own], **look)
            trade.set(
                title=title, xlabel="Tokens a second, in all", ylabel="Tokens a second a user"
            )
            trade.set_ylim(bottom=0)
            gain.set(title=f"Speed over {names[0]}", xlabel="Users at once", ylim=(0, None))
        figure.legend(trade.lines, names, loc="outside upper center", ncols=5, frameon=False)
        figure.savefig(path)


def _draw_bars(axes: "Axes", tables: Tables, figure_of: Callable[[Result], float]) -> None:
    by_contender = list(zip(*(results for _, results in tables), strict=True))
    width = 0.85 / len(by_contender)
    for index, results in enumerate(by_contender):
        places = [
            group + (index - (len(by_contender) - 1) / 2) * width for group in range(len(tables))
        ]
        bars = axes.bar(places, list(map(figure_of, results)), width, color=_colour(index))
        axes.bar_label(bars, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.margins(y=0.12)
    axes.set_xlim(-0.5, len(tables) - 0.5)
    axes.set_xticks(range(len(tables)), [name for name, _ in tables])


def _draw_round_times(axes: "Axes", names: list[str], round_times: RoundTimes) -> None:
    _draw_lines(axes, names, round_times)
    axes.set(title="A draft round, without the hop", xlabel="Drafts", ylabel="Milliseconds")


def _draw_lines(axes: "Axes", names: list[str], lines: dict[str, dict[int, float]]) -> None:
    for name, points in lines.items():
        index = names.index(name)
        marker = _MARKERS[index % len(_MARKERS)]
        axes.plot([*points], [*points.values()], marker=marker, color=_colour(index))
    axes.set_xticks(sorted({x for points in lines.values() for x in points}))
    axes.set_ylim(bottom=0)


def _colour(index: int) -> str:
    return f"C{index - 1}" if index else "darkgrey"
