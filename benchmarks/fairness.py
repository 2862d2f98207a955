"""What a long prompt does to other users, and what many choices cost. The servers take turns."""

import argparse
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from paradraft.bench.endpoint import TIMEOUT, check_status
from paradraft.bench.events import read_events
from paradraft.text.prompt_files import read_prompts

SHORT = "Write a long story about a lighthouse keeper."
TINY = "Hello"  # about 30 tokens with a system prompt
NUM_USUAL_GAPS, JUST_AFTER_SECONDS = 60, 0.1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("long_prompts", type=Path, help="as long_prompts.py writes them")
parser.add_argument("--url", nargs="+", default=["http://127.0.0.1:8000"])
parser.add_argument("--repeats", type=int, default=3, metavar="N")
args, others = parser.parse_args(), ThreadPoolExecutor(1)


def stream(url: str, text: str, **fields: Any) -> Iterator[float]:
    """The time of each piece. Nothing comes from the prefix cache."""
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "temperature": 0}
    body |= {"cache_salt": secrets.token_hex(), "return_token_ids": True, **fields}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=TIMEOUT) as response:
        for event in read_events(check_status(response).iter_bytes()):
            if any(choice.get("token_ids") for choice in event["choices"]):
                yield time.perf_counter()


def time_answer(url: str, text: str, max_tokens: int = 1, **fields: Any) -> float:
    began = time.perf_counter()
    return max(stream(url, text, max_tokens=max_tokens, **fields)) - began


def time_short_after(url: str, long: str) -> float:
    reading = others.submit(time_answer, url, long)
    time.sleep(JUST_AFTER_SECONDS)
    seconds = time_answer(url, SHORT)
    reading.result()
    return seconds


def compare_gaps(url: str, long: str) -> float:
    """Until the long prompt's answer is under way, since a drafter reads it only then."""
    with closing(stream(url, SHORT, ignore_eos=True, temperature=0.7, seed=0)) as pieces:
        times = [*islice(pieces, NUM_USUAL_GAPS + 1)]
        reading = others.submit(time_answer, url, long, 32, ignore_eos=True)
        while not reading.done():
            times.append(next(pieces))
    reading.result()
    gaps = [late - early for early, late in pairwise(times)]
    return max(gaps) / median(gaps[:NUM_USUAL_GAPS])


MEASURES: dict[str, Callable[[str, str], float]] = {
    "A short prompt, alone (s)": lambda url, _: time_answer(url, SHORT),
    "96 choices of two tokens (s)": lambda url, _: time_answer(url, TINY, 2, n=96, temperature=1),
    "The long prompt, alone (s)": time_answer,
    "A short prompt, just after it (s)": time_short_after,
    "A stream's longest gap, over its usual": compare_gaps,
}

texts = [chat.messages[-1]["content"] for chat in read_prompts(args.long_prompts, None)]
for url in args.url:
    time_answer(url, SHORT, 16)
for name, measure in MEASURES.items():
    found = {url: list[float]() for url in args.url}
    for repeat in range(args.repeats):
        for url in args.url[:: -1 if repeat % 2 else 1]:
            found[url].append(measure(url, texts[repeat % len(texts)]))
    cells = [f"{median(own):.2f} ({min(own):.2f} to {max(own):.2f})" for own in found.values()]
    print(f"{name}: {'; '.join(cells)}", flush=True)
