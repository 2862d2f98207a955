"""`paradraft bench`."""

import json
from argparse import Namespace
from dataclasses import asdict

from paradraft.cli import options
from paradraft.prompt_files import read_prompts

DEFAULT_URL = "http://127.0.0.1:8000"


def define(parser: options.Parser) -> None:
    options.add_prompts(parser)
    parser.add_argument(
        "--url",
        action="append",
        help=f"any OpenAI endpoint; repeat it to compare several (default: {DEFAULT_URL})",
    )
    parser.add_argument("--model", help="(default: the first that each endpoint lists)")
    parser.add_argument("--api-key", help="a bearer token, sent to every endpoint")
    parser.add_argument(
        "--max-tokens", type=options.integer(1), default=256, metavar="N", help="(default: 256)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.bench.comparison import compare
    from paradraft.bench.endpoint import find_contenders
    from paradraft.bench.report import format_table

    prompt_sets = [(path, read_prompts(path, args.max_prompts)) for path in args.prompts]
    contenders = [
        contender
        for url in args.url or [DEFAULT_URL]
        for contender in find_contenders(url, args.model, args.api_key)
    ]
    settings = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    for path, prompts in prompt_sets:
        results = compare(contenders, prompts, settings, path.name)
        if args.json:
            print(json.dumps({"prompts": str(path), "results": list(map(asdict, results))}))
        else:
            print(f"\n{path.name}: {len(prompts)} prompts\n{format_table(results)}", flush=True)
