"""Times the return of speculation after bursts of load, while one user keeps asking."""

import argparse
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paradraft.cli.options import DEFAULT_URL

from paradraft.bench.endpoint import find_contenders
from paradraft.text.prompt_files import read_prompts

POLL_SECONDS = 0.1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path)
parser.add_argument("--url", default=DEFAULT_URL)
parser.add_argument("--users", type=int, default=32)
parser.add_argument("--bursts", type=int, default=5)
args = parser.parse_args()

_, server = find_contenders(args.url, None, None)
prompts = itertools.cycle(read_prompts(args.prompts, None))


def ask(max_tokens: int) -> None:
    server.stream(next(prompts), {"max_tokens": max_tokens, "temperature": 0})


def keep_asking() -> None:
    while True:
        ask(256)


def read(pattern: str) -> float:
    lines = server.client.get("metrics").text
    return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", lines, re.MULTILINE)))


def count_from_drafter() -> float:
    return read('paradraft:accepted_tokens_total.*source="model"')


def measure_speed(seconds: float) -> float:
    before = read("vllm:generation_tokens_total")
    time.sleep(seconds)
    return (read("vllm:generation_tokens_total") - before) / seconds


threading.Thread(target=keep_asking, daemon=True).start()
print("Tokens/s before | Paused in the burst | Seconds to resume | Tokens/s in the next 2 s")
for _ in range(args.bursts):
    usual = measure_speed(4)
    with ThreadPoolExecutor(args.users) as users:
        requests = [users.submit(ask, 48) for _ in range(args.users)]
        was_paused = False
        while not any(request.done() for request in requests):
            was_paused |= read("paradraft:speculation_off") > 0
            time.sleep(5 * POLL_SECONDS)
    ended, accepted = time.monotonic(), count_from_drafter()
    while read("paradraft:speculation_off") or count_from_drafter() == accepted:
        time.sleep(POLL_SECONDS)
    delay = time.monotonic() - ended
    print(f"{usual:.0f} | {was_paused} | {delay:.2f} | {measure_speed(2):.0f}", flush=True)
