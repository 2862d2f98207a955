"""Puts a server under load, writes a report, and fails if an objective is missed."""

import sys
from argparse import Namespace

from loadtest import options
from loadtest.figures import Check, check_failures, conclude, percentile, print_times
from loadtest.load import Load
from loadtest.locustfile import USERS
from loadtest.shapes import SHAPES, Shape


def parse_arguments() -> Namespace:
    parser = options.new_parser("loadtest", __doc__)
    options.add_url(parser)
    parser.add_argument("--shape", choices=SHAPES, default="steady", help="(default: steady)")
    options.add_number(parser, "--users", 4, "at the peak")
    options.add_number(parser, "--seconds", 60, "of load")
    parser.add_argument("--max-failures", type=int, default=0, help="in requests (default: 0)")
    options.add_number(parser, "--max-ttft-ms", 2000, "for the p95 time to first token")
    options.add_number(parser, "--max-tpot-ms", 100, "for the p95 time per output token")
    return options.parse(parser)


def check_p95(name: str, milliseconds: list[float | None], limit: float) -> Check:
    p95 = percentile(milliseconds, 95)
    return Check(p95 <= limit, f"p95 {name} is {p95:.1f} ms (at most {limit})")


def main() -> int:
    args = parse_arguments()
    with options.server_url(args) as url:
        print(f"A {args.shape} load of up to {args.users} users for {args.seconds} s on {url}")
        load = Load(url, USERS, report=args.out)
        load.follow(Shape(args.shape, args.users, args.seconds))

    answers = load.answers
    print(f"{len(answers)} requests, of which users hung up on {sum(a.hung_up for a in answers)}")
    print_times(answers)
    print(f"The report is {args.out / 'report.html'}")
    checks = [
        check_failures(answers, args.max_failures),
        check_p95("time to first token", [a.first_token_ms for a in answers], args.max_ttft_ms),
        check_p95("time per output token", [a.per_token_ms for a in answers], args.max_tpot_ms),
    ]
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
