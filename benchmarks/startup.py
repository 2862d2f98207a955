"""The seconds from `paradraft serve` to its first token, and its memory after one answer.

The checkouts take turns, so that a busy spell of the machine falls on all of them. Each needs its
C kernels built. Flags after -- go to `paradraft serve`. Only Linux reports proportional memory.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from servers import start_server

REQUEST = {
    "messages": [{"role": "user", "content": "Write a poem about the sea."}],
    "temperature": 0,
    "ignore_eos": True,
}
ANSWER_TOKENS = 128
SETTLING_SECONDS = 1
MIB = 2**20


class Startup(NamedTuple):
    first_token_seconds: float
    resident_mib: float
    proportional_mib: float  # counts a page that several processes share only once


def ask(client: httpx.Client, url: str, num_tokens: int) -> None:
    body = REQUEST | {"max_tokens": num_tokens}
    client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()


def measure(checkout: Path, serve_flags: list[str]) -> Startup:
    env = os.environ | {"PYTHONPATH": str(checkout.resolve() / "services")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(timeout=600, trust_env=False))
        began = time.perf_counter()
        server, url = start_server(stack, *serve_flags, env=env)
        ask(client, url, 1)
        seconds = time.perf_counter() - began
        ask(client, url, ANSWER_TOKENS)
        time.sleep(SETTLING_SECONDS)
        memory = [one.memory_full_info() for one in (server, *server.children(recursive=True))]
    return Startup(seconds, sum(m.rss for m in memory) / MIB, sum(m.pss for m in memory) / MIB)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    usage = "%(prog)s [CHECKOUT ...] [--repeats N] [-- SERVE_FLAG ...]"
    parser = argparse.ArgumentParser(description=__doc__, usage=usage)
    here = [Path(__file__).parents[1]]
    parser.add_argument(
        "checkouts", nargs="*", type=Path, default=here, metavar="CHECKOUT", help="(default: this)"
    )
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="(default: 5)")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(arguments[:end], argparse.Namespace(serve_flags=arguments[end + 1 :]))
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    for checkout in args.checkouts:
        if not (checkout / "services" / "paradraft").is_dir():  # or the installed one would run
            parser.error(f"{checkout} has no services/paradraft")
    return args


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    # The first round only writes bytecode and fills the page cache.
    _, *rounds = (
        [measure(checkout, args.serve_flags) for checkout in args.checkouts]
        for _ in range(1 + args.repeats)
    )
    for checkout, *startups in zip(args.checkouts, *rounds, strict=True):
        seconds, resident, proportional = map(median, zip(*startups, strict=True))
        print(
            f"{checkout}: first token after {seconds:.2f} s, "
            f"{resident:.0f} MiB resident, {proportional:.0f} MiB proportional"
        )


if __name__ == "__main__":
    main()
