"""Kills, freezes and swaps under load, and fails if a client or the server is any the worse."""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import gevent

from loadtest import options
from loadtest.chaos import aftermath, timings
from loadtest.chaos.admin import Admin
from loadtest.chaos.aftermath import settled
from loadtest.chaos.schedule import KINDS, Fault, plan
from loadtest.chaos.strikes import Striker
from loadtest.chaos.swaps import Swapper
from loadtest.chaos.traffic import RepeatingUser, check_texts, rehearse, take_references
from loadtest.figures import Check, check_failures, conclude, print_times
from loadtest.load import Load
from loadtest.server import Server, serving

NUM_REPLICAS = 2
SERVE_FLAGS = [
    f"--replicas={NUM_REPLICAS}",
    "--num-speculative-tokens=4",  # or a busy machine would stop drafting, and hide those faults
    "--max-model-len=384",
    f"--kv-cache-memory-bytes={32 * 2**20}",  # small, so that its filling does not look like a leak
]
WARM_UP_SECONDS = 8
SHORT = {"seconds": 45, "faults": len(KINDS), "max_recovery_seconds": math.inf}


def parse_arguments() -> Namespace:
    parser = options.new_parser("loadtest.chaos", __doc__)
    parser.add_argument("--short", action="store_true", help="one fault of each kind in 45 s")
    options.add_number(parser, "--seconds", 900, "over which the faults are spread")
    options.add_number(parser, "--faults", 4 * len(KINDS), f"at least {len(KINDS)}")
    options.add_number(parser, "--users", 3, "throughout")
    options.add_number(parser, "--max-recovery-seconds", 15, "of a killed drafter")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule (default: 0)")
    if parser.parse_args().short:
        parser.set_defaults(**SHORT)
    args = options.parse(parser)
    if args.faults < len(KINDS):
        parser.error(f"--faults must be at least {len(KINDS)}, for one of each kind")
    return args


def inject(faults: Sequence[Fault], seconds: float, striker: Striker, swapper: Swapper) -> None:
    """Returns when the time is up and every fault has run its course."""
    start, ongoing = time.monotonic(), []
    for fault in faults:
        time.sleep(max(0, start + fault.at - time.monotonic()))
        if fault.action == "swap":
            ongoing.append(gevent.spawn(swapper.swap, fault.subject))
        elif strike := striker.aim(fault):
            ongoing.append(gevent.spawn(striker.carry_out, strike))
        else:
            print(f"No {fault.subject} became ready to be struck, so the faults end here")
            break
        print(f"{time.monotonic() - start:4.0f} s  {fault.action} {fault.subject}")
    else:
        time.sleep(max(0, start + seconds - time.monotonic()))
    gevent.joinall(ongoing, raise_error=True)


def check_faults(num_planned: int, striker: Striker, swapper: Swapper) -> list[Check]:
    strikes = striker.strikes
    num_injected = sum(strike.has_landed for strike in strikes) + swapper.num_faults
    num_healed = sum(strike.recovered < math.inf for strike in strikes)
    return [
        Check(num_injected == num_planned, f"{num_injected} of {num_planned} faults were injected"),
        Check(
            num_healed == len(strikes), f"{num_healed} of {len(strikes)} struck workers came back"
        ),
        *swapper.checks(),
        settled(swapper.check_replicas),
    ]


def run(args: Namespace, server: Server, drafters: Path) -> list[Check]:
    admin, random = Admin(server), Random(args.seed)
    faults = plan(args.faults, args.seconds, random)
    striker, swapper = Striker(admin, server.process, random), Swapper(admin, drafters)

    whole_at_first = settled(lambda: aftermath.check_workers(admin, NUM_REPLICAS))
    references = take_references(server.url)
    rehearsed = check_texts(rehearse(server.url, NUM_REPLICAS), references)
    sources = settled(lambda: aftermath.check_sources(admin))
    for check in (whole_at_first, check_failures(references), rehearsed, sources):
        if not check.holds:
            return [Check(False, f"before any fault, {check.finding}")]

    load = Load(server.url, [RepeatingUser], report=args.out)
    with load.steady(args.users):
        time.sleep(WARM_UP_SECONDS)
        calm_gaps = timings.gaps_of(load.answers)
        warm, start = aftermath.footprint(server.process), time.monotonic()
        inject(faults, args.seconds, striker, swapper)
        workers = settled(lambda: aftermath.check_workers(admin, NUM_REPLICAS))
        accepted = aftermath.accepted_drafts(admin)
        drafts = settled(lambda: aftermath.check_drafts(admin, accepted, NUM_REPLICAS))

    timings.print_strikes(striker.strikes, load.answers, start)
    print(f"Before any fault: {timings.describe_gaps(calm_gaps)}")
    print_times(load.answers)
    print(f"Streams resumed: {sum(admin.metric('paradraft:resumed_streams_total').values()):g}")
    print(f"Swaps tried again after a 503: {swapper.num_retries}")
    return [
        sources,
        check_failures(load.answers),
        check_texts(load.answers, references),
        *check_faults(len(faults), striker, swapper),
        timings.check_drafter_recovery(striker.strikes, args.max_recovery_seconds),
        workers,
        drafts,
        settled(lambda: aftermath.check_idle(admin, NUM_REPLICAS)),
        settled(lambda: aftermath.check_footprint(server.process, warm)),
    ]


def main() -> int:
    args = parse_arguments()
    with (
        TemporaryDirectory(prefix="paradraft-chaos-") as drafters,
        serving([*SERVE_FLAGS, *args.serve_flags], args.out) as server,
    ):
        return conclude(run(args, server, Path(drafters)))


if __name__ == "__main__":
    sys.exit(main())
