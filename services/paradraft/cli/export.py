"""`paradraft export`."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from paradraft.cli import options


def define(parser: options.Parser) -> None:
    parser.add_argument("drafter", metavar="DRAFTER", help="a folder, a hub id or `bundled`")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the checkpoint")
    parser.add_argument("--model", help="its verifier (default: the one that the drafter names)")
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.drafter.export import export, vllm_settings

    config = export(args.drafter, args.model, args.out)
    print(
        f"Wrote {args.out}: {config.algorithm} for {config.origin.name}, in the Speculators format."
    )
    settings = json.dumps(vllm_settings(config, args.out))
    releases = " up to 0.33" if config.algorithm == "peagle" else ""
    print(f"For vLLM{releases}:", shlex.join(["--speculative-config", settings]))
