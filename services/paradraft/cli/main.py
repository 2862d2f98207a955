"""`paradraft COMMAND`. Commands import late, so that the gateway never loads torch."""

import argparse
import signal
import sys

from paradraft import __version__
from paradraft.cli import bench, check, export, learning, serve, services, train
from paradraft.cluster import child
from paradraft.core import logs
from paradraft.core.errors import UserError

EXIT_USER_ERROR = 2

_JOBS = ("train", "export", "bench", "check", "learn")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paradraft",
        description="An OpenAI-compatible LLM server with parallel speculative decoding.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, define, summary in [
        ("serve", serve.define, "serve a model: the gateway, a verifier and a drafter"),
        ("train", train.define, "train a drafter for a model"),
        ("learn", learning.define, "inspect, pin, restore or purge what --learn has made"),
        ("export", export.define, "write a drafter as a Speculators checkpoint"),
        ("bench", bench.define, "measure running servers, or compare drafters"),
        ("check", check.define, "show that a server's speculation does not change its text"),
        ("gateway", services.define_gateway, "run only the HTTP gateway"),
        ("verifier", services.define_verifier, "run only the verifier worker"),
        ("drafter", services.define_drafter, "run only the drafter worker"),
        ("trainer", services.define_trainer, "run only the trainer of --learn"),
        ("replica", serve.define_replica, "run a verifier with its drafter, and no gateway"),
        ("probe", services.define_probe, "exit with 0 if a worker answers"),
    ]:
        define(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def main() -> None:
    args = build_parser().parse_args()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        logs.set_up(args.command)
        args.run(args)
    except (UserError, OSError) as error:
        if not child.tell_parent(error):
            print(f"paradraft {args.command}: error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
    except KeyboardInterrupt:
        # Being stopped is how a server ends well, and how a job does not.
        sys.exit(128 + signal.SIGINT if args.command in _JOBS else 0)
