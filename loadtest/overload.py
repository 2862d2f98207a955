"""Measures a server at its capacity, and then with ten times as many users."""

import sys
import time
from argparse import Namespace

from locust import between, task

from loadtest import options
from loadtest.figures import Check, check_failures, conclude, percentile, print_times, spread
from loadtest.load import Load
from loadtest.prompts import CHAT, CODE, question
from loadtest.streaming_user import StreamingUser
from loadtest.streams import Answer

EXCESS = 10
WARM_UP_SECONDS = 3


class EagerUser(StreamingUser):
    wait_time = between(0, 0.1)

    def on_start(self) -> None:
        super().on_start()
        time.sleep(self.random.random())  # or the refused would all come back in step

    @task
    def ask_again(self) -> None:
        messages = question(CHAT + CODE, self.random)
        self.ask({"messages": messages, "max_tokens": 64, "ignore_eos": True, "temperature": 0})


def parse_arguments() -> Namespace:
    parser = options.new_parser("loadtest.overload", __doc__)
    options.add_url(parser)
    options.add_number(parser, "--capacity", 4, "the server's --max-concurrent-requests")
    options.add_number(parser, "--seconds", 30, "at each load")
    return options.parse(parser)


def run(url: str, num_users: int, seconds: float) -> list[Answer]:
    load = Load(url, [EagerUser])
    with load.steady(num_users):
        time.sleep(seconds)
    return load.answers


def measure(url: str, num_users: int, seconds: float) -> tuple[list[Answer], list[Answer]]:
    answers = run(url, num_users, seconds)
    admitted = [answer for answer in answers if answer.retry_after is None]
    refused = [answer for answer in answers if answer.retry_after is not None]
    print(f"\n{num_users} users: {len(admitted)} requests admitted, {len(refused)} refused")
    print(f"Time to a refusal: {spread([answer.total_ms for answer in refused])}")
    print_times(admitted)
    return admitted, refused


def main() -> int:
    args = parse_arguments()
    with options.server_url(args, f"--max-concurrent-requests={args.capacity}") as url:
        run(url, args.capacity, WARM_UP_SECONDS)
        calm, refused_early = measure(url, args.capacity, args.seconds)
        crowded, refused = measure(url, EXCESS * args.capacity, args.seconds)

    before, after = (percentile([a.per_token_ms for a in load], 50) for load in (calm, crowded))
    print(
        f"\nUnder overload the median time per output token is {after / before:.2f} times as long"
    )
    checks = [
        check_failures(calm + crowded),
        Check(not refused_early, f"{len(refused_early)} requests were refused within capacity"),
        Check(bool(refused), f"{len(refused)} requests were refused beyond it, with Retry-After"),
    ]
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
