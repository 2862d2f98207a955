"""`paradraft bench`."""

import json
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paradraft.cli import options, values, workers
from paradraft.cluster.child import Child
from paradraft.core.cores import count_cores
from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.models import open_model
from paradraft.models.hub import DEFAULT_MODEL
from paradraft.text.prompt_files import Chat, read_numbered_prompts, read_prompts

if TYPE_CHECKING:
    from paradraft.bench.endpoint import Contender
    from paradraft.bench.plot import Tables
    from paradraft.bench.report import RoundTimes

DEFAULT_REPEATS, DEFAULT_REQUESTS_PER_USER = 3, 3

PromptSets = list[tuple[Path, list[Chat]]]


def define(parser: options.Parser) -> None:
    options.add_prompts(parser)
    parser.add_argument(
        "--url",
        action="append",
        help=f"any OpenAI endpoint; repeat it to compare several (default: {options.DEFAULT_URL})",
    )
    parser.add_argument(
        "--name", action="append", help="for each --url in turn; it is then asked only as it stands"
    )
    parser.add_argument(
        "--drafter",
        nargs="+",
        action="extend",
        metavar="DIR|HUB_ID|bundled|lookup",
        help="start a server for each, and compare them; the flags further down are for these",
    )
    parser.add_argument(
        "--model", help="(default: the first that each endpoint lists; with --drafter, serve's)"
    )
    parser.add_argument("--api-key", help="a bearer token, sent to every --url")
    parser.add_argument(
        "--max-tokens", type=values.integer(1), default=256, metavar="N", help="(default: 256)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0)")
    parser.add_argument("--unseeded", action="store_true", help="send no seeds; texts then differ")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the results: .png, .svg or .pdf"
    )
    _define_sweep(parser)
    options.add_drafter_placement(parser)
    options.add_speculation(parser)
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def _define_sweep(parser: options.Parser) -> None:
    group = parser.add_argument_group("load")
    group.add_argument(
        "--concurrency",
        type=values.concurrency,
        nargs="+",
        metavar="N",
        help="sweep these numbers of users, in place of one request at a time",
    )
    group.add_argument(
        "--repeats",
        type=values.integer(1),
        metavar="N",
        help=f"trials at each load (default: {DEFAULT_REPEATS})",
    )
    group.add_argument(
        "--requests-per-user",
        type=values.integer(1),
        metavar="N",
        help=f"in a trial (default: {DEFAULT_REQUESTS_PER_USER})",
    )
    group.add_argument(
        "--fixed-lengths",
        type=values.draft_length,
        nargs="+",
        default=[],
        metavar="N",
        help="also start each --drafter with each of these draft lengths",
    )
    group.add_argument(
        "--results",
        type=Path,
        metavar="FILE",
        help="add the sweep to this file, and plot all that it holds",
    )


def run(args: Namespace) -> None:
    from paradraft.bench import plot
    from paradraft.bench.endpoint import find_contenders

    prompt_sets = [
        (path, read_prompts(path, args.max_prompts, args.prompt_column)) for path in args.prompts
    ]
    _check(args)
    if args.plot:
        plot.check_target(args.plot)
    urls = args.url or ([] if args.drafter else [options.DEFAULT_URL])
    found = [find_contenders(url, args.model, args.api_key) for url in urls]
    others = [contender for ways in found for contender in ways]
    if args.name:
        others = [replace(ways[-1], name=n) for ways, n in zip(found, args.name, strict=True)]
    with ExitStack() as children:
        contenders = _start_servers(args, children) + others
        for path in args.prompts:
            _try_likeliest_refusals(args, contenders, path)
        if args.unseeded:
            contenders = [replace(contender, is_seeded=False) for contender in contenders]
        if args.concurrency:
            _sweep(args, contenders, prompt_sets)
            return
        tables = _compare(args, contenders, prompt_sets)
    round_times = _time_rounds(args, prompt_sets[0][1])
    if args.plot:
        plot.draw(args.plot, tables, round_times)


def _try_likeliest_refusals(args: Namespace, contenders: list["Contender"], path: Path) -> None:
    """The longest prompt of each order of roles, so that a refusal does not end a long run."""
    rows = read_numbered_prompts(path, args.prompt_column)[: args.max_prompts]
    rows.sort(key=lambda row: sum(len(message["content"]) for message in row[1].messages))
    longest = {tuple(message["role"] for message in row[1].messages): row for row in rows}
    for (line, chat), contender in product(longest.values(), contenders):
        try:
            contender.try_prompt(chat, _settings(args))
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from error


def _compare(args: Namespace, contenders: list["Contender"], prompt_sets: PromptSets) -> "Tables":
    from paradraft.bench.comparison import summarize, take_turns
    from paradraft.bench.floor import MemoryFloor
    from paradraft.bench.report import format_table, title_of

    names, floor = [one.name for one in contenders], MemoryFloor(args.threads or count_cores())
    tables, all_turns = [], []
    for path, prompts in prompt_sets:
        turns = take_turns(contenders, prompts, _settings(args), floor, path.name)
        all_turns += turns
        tables.append((path.stem, results := summarize(names, turns)))
        record = {"prompts": str(path), "results": list(map(asdict, results))}
        _show(args, record, title_of(path.name, results), format_table(results))
    if len(tables) > 1:
        tables.append(("all", results := summarize(names, all_turns)))
        if not args.json:
            _show(args, {}, title_of("All together", results), format_table(results))
    return tables


def _sweep(args: Namespace, contenders: list["Contender"], prompt_sets: PromptSets) -> None:
    from paradraft.bench.plot import draw_sweeps
    from paradraft.bench.report import format_sweep
    from paradraft.bench.saved_sweeps import SavedSweeps
    from paradraft.bench.sweep import sweep

    saved = SavedSweeps(args.results) if args.results else None
    loads, repeats, sweeps = sorted({*args.concurrency}), args.repeats or DEFAULT_REPEATS, []
    for path, prompts in prompt_sets:
        points = sweep(
            contenders,
            prompts,
            _settings(args),
            loads,
            repeats=repeats,
            requests_per_user=args.requests_per_user or DEFAULT_REQUESTS_PER_USER,
        )
        sweeps.append((path.stem, saved.add(path.name, points) if saved else points))
        record = {"prompts": str(path), "points": list(map(asdict, points))}
        _show(args, record, f"{path.name}: medians of {repeats} trials", format_sweep(points))
    if args.plot:
        draw_sweeps(args.plot, sweeps)


def _settings(args: Namespace) -> dict[str, Any]:
    return {"max_tokens": args.max_tokens, "temperature": args.temperature}


def _show(args: Namespace, record: dict[str, Any], title: str, table: str) -> None:
    print(json.dumps(record) if args.json else f"\n{title}\n{table}", flush=True)


def _check(args: Namespace) -> None:
    given = options.given(args, (*workers.FLAGS, "fixed_lengths"))
    if not args.concurrency:
        given.pop("threads", None)  # it also measures the floor
    if given and not args.drafter:
        raise UserError(f"{options.flag(min(given))} is for the servers that --drafter starts.")
    if args.drafter and args.api_key and not args.url:
        raise UserError("--api-key is for the servers at --url.")
    if args.name and not len({*args.name}) == len(args.name) == len(args.url or ()):
        raise UserError("Give each --url a --name of its own, or none of them.")
    if (args.repeats or args.requests_per_user or args.results) and not args.concurrency:
        raise UserError("--repeats, --requests-per-user and --results need --concurrency.")
    if args.fixed_lengths and "none" in args.drafter:
        raise UserError("--fixed-lengths needs a drafter or lookup.")
    if args.draft_sample_method == "probabilistic" and not (args.unseeded and args.temperature):
        raise UserError("--draft-sample-method probabilistic needs --unseeded and a --temperature.")
    for source in args.drafter or ():
        workers.check_source(args, source)


def _start_servers(args: Namespace, children: ExitStack) -> list["Contender"]:
    """Plain decoding first, and then each drafter."""
    from paradraft.bench.endpoint import find_contenders
    from paradraft.rpc.security import ensure_token

    model, flags = args.model or DEFAULT_MODEL, options.given(args, workers.FLAGS)

    def start(name: str, source: str, flags: dict[str, Any]) -> "Contender":
        address = workers.start_verifier(children, model, source, flags).wait_for_address()
        gateway = children.enter_context(Child("gateway", [model, f"--verifier-address={address}"]))
        key = options.key_to_send()  # which the child inherits
        _, speculative = find_contenders(gateway.wait_for_address(), model, key)
        return replace(speculative, name=name)

    if not args.drafter:
        return []
    ensure_token()
    contenders = [start("plain", "none", options.given(args, options.HARDWARE_FLAGS))]
    for source in dict.fromkeys(args.drafter):
        contenders.append(start(source, source, flags))
        for length in dict.fromkeys(args.fixed_lengths):
            fixed = flags | {"num_speculative_tokens": length}
            contenders.append(start(f"{source}, fixed at {length}", source, fixed))
    return contenders


def _time_rounds(args: Namespace, prompts: list[Chat]) -> "RoundTimes":
    sources = [source for source in args.drafter or () if source not in WITHOUT_NETWORK]
    if not sources:
        return {}
    from paradraft.bench.report import format_round_times
    from paradraft.bench.round_times import time_rounds

    times = time_rounds(
        open_model(args.model or DEFAULT_MODEL), sources, prompts, options.hardware(args)
    )
    title = "Milliseconds a round, without the hop"
    _show(args, {"round_ms_by_number_of_drafts": times}, title, format_round_times(times))
    return times
