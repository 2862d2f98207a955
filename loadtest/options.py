"""Flags that the three commands share."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadtest.server import serving


def new_parser(module: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m {module}", description=description)
    out = Path("build", module.rpartition(".")[2])
    parser.add_argument("--out", type=Path, default=out, help="for reports (default: %(default)s)")
    parser.add_argument("serve_flags", nargs="*", help="after --, for `paradraft serve`")
    return parser


def add_number(parser: ArgumentParser, flag: str, default: int, meaning: str) -> None:
    parser.add_argument(
        flag, type=positive, default=default, help=f"{meaning} (default: {default})"
    )


def add_url(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="of a running server (default: start one)")


def parse(parser: ArgumentParser) -> Namespace:
    args = parser.parse_args()
    if getattr(args, "url", None) and args.serve_flags:
        parser.error("flags for `paradraft serve` cannot apply to the server at --url")
    args.out.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be 1 or more")
    return int(text)


@contextmanager
def server_url(args: Namespace, *flags: str) -> Iterator[str]:
    if args.url:
        yield args.url
    else:
        with serving([*flags, *args.serve_flags], args.out) as server:
            yield server.url
