"""`paradraft bench`."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from paradraft.cli.command import Command
from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting
from paradraft.core.settings.engine import (
    DEFAULT_MODEL,
    DrafterLink,
    Hardware,
    Lora,
    Quantization,
    Speculation,
)
from paradraft.core.settings.prompts import PromptFiles
from paradraft.core.settings.services import (
    DEFAULT_URL,
    InProcess,
    ReplicaSettings,
)
from paradraft.models import open_model
from paradraft.models.draft_models import is_draft_model
from paradraft.text.prompt_files import Chat, read_numbered_prompts, read_prompts

if TYPE_CHECKING:
    from paradraft.bench.endpoint import Contender
    from paradraft.bench.plot import Tables
    from paradraft.bench.report import RoundTimes

PromptSets = list[tuple[Path, list[Chat]]]
_OF_SERVERS = (
    Speculation,
    DrafterLink,
    InProcess,
    Quantization,
    Lora,
    "device",
    "kernels",
    "fixed_lengths",
)


@dataclass(frozen=True, kw_only=True)
class Sweep(Settings):
    title: ClassVar[str] = "Load"

    concurrency: tuple[int, ...] = setting(
        (), "sweep these numbers of users", values.concurrency, "N", "words"
    )
    repeats: int = setting(3, "trials at each load", values.integer(1))
    requests_per_user: int = setting(3, "in a trial", values.integer(1))
    results: Path | None = setting(
        None, "add the sweep to this file, and plot all that it holds", values.path, "FILE"
    )


@dataclass(frozen=True, kw_only=True)
class BenchSettings(
    PromptFiles, Sweep, Speculation, DrafterLink, InProcess, Hardware, Quantization, Lora
):
    url: tuple[str, ...] = setting(
        (), f"any OpenAI endpoint; repeatable (default: {DEFAULT_URL})", metavar="URL"
    )
    name: tuple[str, ...] = setting(
        (), "for each --url in turn, which is then asked only as it stands", metavar="NAME"
    )
    api_key: str | None = setting(None, "a bearer token, sent to every --url", metavar="KEY")
    drafter: tuple[str, ...] = setting(
        (),
        "start a server for each, with the speculation and hardware below",
        metavar="SOURCE",
        form="words",
    )
    fixed_lengths: tuple[int, ...] = setting(
        (), "and one for each of these draft lengths", values.draft_length, "N", "words"
    )
    model: str | None = setting(
        None, "to ask for (default: the first listed; with --drafter, serve's)", metavar="MODEL"
    )
    max_tokens: int = setting(256, "in an answer", values.integer(1))
    temperature: float = setting(0.0, "of every request", float, "T")
    unseeded: bool = setting(False, "send no seeds; texts then differ")
    json: bool = setting(False, "print a line of JSON for each table")
    plot: Path | None = setting(None, "draw the results: .png, .svg or .pdf", values.path, "FILE")

    def check(self) -> None:
        super().check()
        if not self.drafter:  # without a sweep, the threads also measure the floor
            threads = ["threads"] if self.concurrency else []
            self.refuse("is for the servers that --drafter starts", *_OF_SERVERS, *threads)
        if self.drafter and not self.url:
            self.refuse("is for the servers at --url", "api_key")
        if self.name and not len({*self.name}) == len(self.name) == len(self.url):
            raise UserError("Give each --url a --name of its own, or none of them.")
        if not self.concurrency:
            self.refuse("needs --concurrency", Sweep)
        if self.fixed_lengths and "none" in self.drafter:
            raise UserError("--fixed-lengths needs a drafter or lookup.")
        if self.draft_sample_method == "probabilistic" and not (self.unseeded and self.temperature):
            raise UserError(
                "--draft-sample-method probabilistic needs --unseeded and a --temperature."
            )
        for source in self.drafter:
            self.replica.check_drafter(source)

    @property
    def replica(self) -> ReplicaSettings:
        return self.narrow(ReplicaSettings, model=self.model or DEFAULT_MODEL, drafter=None)


def _bench(settings: BenchSettings) -> None:
    from paradraft.bench import plot
    from paradraft.bench.endpoint import find_contenders

    prompt_sets = [
        (path, read_prompts(path, settings.max_prompts, settings.prompt_column))
        for path in settings.prompts
    ]
    if settings.plot:
        plot.check_target(settings.plot)
    urls = settings.url or (() if settings.drafter else (DEFAULT_URL,))
    found = [find_contenders(url, settings.model, settings.api_key) for url in urls]
    others = [contender for ways in found for contender in ways]
    if settings.name:
        others = [replace(ways[-1], name=n) for ways, n in zip(found, settings.name, strict=True)]
    with ExitStack() as children:
        contenders = _start_servers(settings, children) + others
        for path in settings.prompts:
            _try_likeliest_refusals(settings, contenders, path)
        if settings.unseeded:
            contenders = [replace(contender, is_seeded=False) for contender in contenders]
        if settings.concurrency:
            _sweep(settings, contenders, prompt_sets)
            return
        tables = _compare(settings, contenders, prompt_sets)
    round_times = _time_rounds(settings, prompt_sets[0][1])
    if settings.plot:
        plot.draw(settings.plot, tables, round_times)


def _try_likeliest_refusals(
    settings: BenchSettings, contenders: list["Contender"], path: Path
) -> None:
    """The longest prompt of each order of roles, so that a refusal does not end a long run."""
    rows = read_numbered_prompts(path, settings.prompt_column)[: settings.max_prompts]
    rows.sort(key=lambda row: sum(len(message["content"]) for message in row[1].messages))
    longest = {tuple(message["role"] for message in row[1].messages): row for row in rows}
    for (line, chat), contender in product(longest.values(), contenders):
        try:
            contender.try_prompt(chat, _fields(settings))
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from error


def _compare(
    settings: BenchSettings, contenders: list["Contender"], prompt_sets: PromptSets
) -> "Tables":
    from paradraft.bench.comparison import summarize, take_turns
    from paradraft.bench.floor import MemoryFloor
    from paradraft.bench.report import format_table, title_of

    names, floor = [one.name for one in contenders], MemoryFloor(settings.num_threads)
    tables, all_turns = [], []
    for path, prompts in prompt_sets:
        turns = take_turns(contenders, prompts, _fields(settings), floor, path.name)
        all_turns += turns
        tables.append((path.stem, results := summarize(names, turns)))
        record = {"prompts": str(path), "results": list(map(asdict, results))}
        _show(settings, record, title_of(path.name, results), format_table(results))
    if len(tables) > 1:
        tables.append(("all", results := summarize(names, all_turns)))
        if not settings.json:
            _show(settings, {}, title_of("All together", results), format_table(results))
    return tables


def _sweep(settings: BenchSettings, contenders: list["Contender"], prompt_sets: PromptSets) -> None:
    from paradraft.bench.plot import draw_sweeps
    from paradraft.bench.report import format_sweep
    from paradraft.bench.saved_sweeps import SavedSweeps
    from paradraft.bench.sweep import sweep

    saved = SavedSweeps(settings.results) if settings.results else None
    loads, repeats, sweeps = sorted({*settings.concurrency}), settings.repeats, []
    for path, prompts in prompt_sets:
        points = sweep(
            contenders,
            prompts,
            _fields(settings),
            loads,
            repeats=repeats,
            requests_per_user=settings.requests_per_user,
        )
        sweeps.append((path.stem, saved.add(path.name, points) if saved else points))
        record = {"prompts": str(path), "points": list(map(asdict, points))}
        _show(settings, record, f"{path.name}: medians of {repeats} trials", format_sweep(points))
    if settings.plot:
        draw_sweeps(settings.plot, sweeps)


def _fields(settings: BenchSettings) -> dict[str, Any]:
    return {"max_tokens": settings.max_tokens, "temperature": settings.temperature}


def _show(settings: BenchSettings, record: dict[str, Any], title: str, table: str) -> None:
    print(json.dumps(record) if settings.json else f"\n{title}\n{table}", flush=True)


def _start_servers(settings: BenchSettings, children: ExitStack) -> list["Contender"]:
    """Plain decoding first, and then each drafter."""
    from paradraft.cli.servers import Server

    def start(name: str, source: str, replica: ReplicaSettings) -> "Contender":
        return Server(name, source, replica, children).contender

    if not settings.drafter:
        return []
    what_is_served = {
        name: getattr(settings.replica, name) for name in ("model", "lora", "quantization")
    }
    contenders = [
        start(
            "plain",
            "none",
            settings.narrow(Hardware).narrow(ReplicaSettings, **what_is_served),
        )
    ]
    for source in dict.fromkeys(settings.drafter):
        contenders.append(start(source, source, settings.replica))
        for length in dict.fromkeys(settings.fixed_lengths):
            fixed = replace(settings.replica, num_speculative_tokens=length)
            contenders.append(start(f"{source}, fixed at {length}", source, fixed))
    return contenders


def _time_rounds(settings: BenchSettings, prompts: list[Chat]) -> "RoundTimes":
    """A language model's is simply a pass for each draft."""
    neural = (source for source in settings.drafter if source not in WITHOUT_NETWORK)
    sources = [source for source in neural if not is_draft_model(source)]
    if not sources:
        return {}
    from paradraft.bench.report import format_round_times
    from paradraft.bench.round_times import time_rounds

    times = time_rounds(
        open_model(settings.replica.model, settings.lora),
        sources,
        prompts,
        settings,
        settings.quantization,
    )
    title = "Milliseconds a round, without the hop"
    _show(settings, {"round_ms_by_number_of_drafts": times}, title, format_round_times(times))
    return times


BENCH = Command(
    "measure running servers, or compare drafters",
    BenchSettings,
    _bench,
    [
        "--prompts prompts.txt",
        "--prompts prompts.txt --drafter bundled lookup",
        "--prompts prompts.txt --concurrency 1 4 16 --plot load.png",
    ],
    reads_variables=False,  # a key in the environment must not go to any --url
)
