"""`paradraft bench`."""

import json
import os
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from paradraft.cli import options, workers
from paradraft.cli.child import Child
from paradraft.errors import UserError
from paradraft.model_files import DEFAULT_MODEL
from paradraft.prompt_files import Messages, read_prompts

if TYPE_CHECKING:
    from paradraft.bench.endpoint import Contender
    from paradraft.bench.report import RoundTimes

DEFAULT_URL = "http://127.0.0.1:8000"

_SERVER_FLAGS = options.HARDWARE_FLAGS + options.SPECULATION_FLAGS


def define(parser: options.Parser) -> None:
    options.add_prompts(parser)
    parser.add_argument(
        "--url",
        action="append",
        help=f"any OpenAI endpoint; repeat it to compare several (default: {DEFAULT_URL})",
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
        "--max-tokens", type=options.integer(1), default=256, metavar="N", help="(default: 256)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the results: .png, .svg or .pdf"
    )
    options.add_speculation(parser)
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.bench import plot, report
    from paradraft.bench.comparison import compare
    from paradraft.bench.endpoint import find_contenders

    prompt_sets = [(path, read_prompts(path, args.max_prompts)) for path in args.prompts]
    _check(args)
    if args.plot:
        plot.check_target(args.plot)
    urls = args.url or ([] if args.drafter else [DEFAULT_URL])
    others = [found for url in urls for found in find_contenders(url, args.model, args.api_key)]
    settings, tables = {"max_tokens": args.max_tokens, "temperature": args.temperature}, []
    with ExitStack() as children:
        contenders = _start_servers(args, children) + others
        for path, prompts in prompt_sets:
            results = compare(contenders, prompts, settings, path.name)
            tables.append((path.stem, results))
            if args.json:
                print(json.dumps({"prompts": str(path), "results": list(map(asdict, results))}))
            else:
                table = report.format_table(results)
                print(f"\n{path.name}: {len(prompts)} prompts\n{table}", flush=True)

    round_times = _time_rounds(args, prompt_sets[0][1])
    if round_times and args.json:
        print(json.dumps({"round_ms_by_number_of_drafts": round_times}))
    elif round_times:
        print(f"\nMilliseconds a round, without the hop\n{report.format_round_times(round_times)}")
    if args.plot:
        plot.draw(args.plot, tables, round_times)


def _check(args: Namespace) -> None:
    if not args.drafter and (given := options.given(args, _SERVER_FLAGS)):
        raise UserError(
            f"--{min(given).replace('_', '-')} is for the servers that --drafter starts."
        )
    if args.drafter and args.api_key and not args.url:
        raise UserError("--api-key is for the servers at --url.")
    for source in args.drafter or ():
        workers.check_source(args, source)


def _start_servers(args: Namespace, children: ExitStack) -> list["Contender"]:
    """Plain decoding on the first server, and then each with its drafter."""
    from paradraft.bench.endpoint import find_contenders

    model, flags = args.model or DEFAULT_MODEL, options.given(args, _SERVER_FLAGS)
    contenders: list[Contender] = []
    for source in dict.fromkeys(args.drafter or ()):
        address = workers.start_verifier(children, model, source, flags).wait_for_address()
        gateway = children.enter_context(Child("gateway", [model, f"--verifier-address={address}"]))
        key = os.environ.get(options.API_KEY_VARIABLE)  # which the child inherits
        plain, speculative = find_contenders(gateway.wait_for_address(), model, key)
        contenders = contenders or [replace(plain, name="plain")]
        contenders.append(replace(speculative, name=source))
    return contenders


def _time_rounds(args: Namespace, prompts: list[Messages]) -> "RoundTimes":
    sources = [source for source in args.drafter or () if source not in workers.WITHOUT_NETWORK]
    if not sources:
        return {}
    from paradraft.bench.round_times import time_rounds

    return time_rounds(args.model or DEFAULT_MODEL, sources, prompts, options.hardware(args))
