"""What `--learn` costs one user, against a server without it, request by request.

Unknown arguments go to both servers. They verify drafts of one fixed length, so that they do the
same work, and the comparison ends when the learning one has made its first candidate.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from paradraft.bench.endpoint import Contender, Run, find_contenders
from paradraft.text.prompt_files import Chat, read_prompts
from servers import start_server

SETTINGS = {"max_tokens": 96, "temperature": 0}
FLAGS = ("--no-ray", "--num-speculative-tokens=4")

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("prompts", type=Path, help="some hundreds")
parser.add_argument("--pause", type=float, default=1.2, help="seconds before each request")
parser.add_argument(
    "--pairs", type=int, default=25, help="at most, in each of the trainer's states"
)
args, serve_flags = parser.parse_known_args()


def start(stack: ExitStack, *flags: str) -> tuple[psutil.Popen, Contender]:
    process, url = start_server(stack, *FLAGS, *flags, *serve_flags)
    server = find_contenders(url, None, None)[-1]
    server.warm_up(SETTINGS)
    return process, server


def read_learning() -> dict:
    return learning.client.get("learning").json()["learning"]


def time_learning(chat: Chat) -> tuple[Run, str]:
    """With what the trainer was doing as the request came."""
    time.sleep(args.pause)
    state = read_learning()["trainer"]
    return learning.stream(chat, SETTINGS), state


def time_usual(chat: Chat) -> Run:
    """The other server is stopped meanwhile, or it would train on these cores."""
    with ExitStack() as stack:
        for process in [gateway, *gateway.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(process.resume)
        time.sleep(args.pause)
        return usual.stream(chat, SETTINGS)


def compare_while(state: str) -> None:
    pairs: list[tuple[Run, Run]] = []
    while len(pairs) < args.pairs and not any(read_learning()["candidates"].values()):
        chat, is_usual_first = next(prompts), len(pairs) % 2
        earlier = time_usual(chat) if is_usual_first else None
        run, found = time_learning(chat)
        if found == state:
            pairs.append((run, earlier or time_usual(chat)))
    ours, theirs = (
        sum(run.total_seconds - run.first_token_seconds for run in runs)
        for runs in zip(*pairs, strict=True)
    )
    delays = [1000 * (a.first_token_seconds - b.first_token_seconds) for a, b in pairs]
    print(
        f"Trainer {state}, {len(pairs)} pairs: time per token {ours / theirs - 1:+.1%}, "
        f"first token {median(delays):+.0f} ms in the median and {max(delays):+.0f} ms at most, "
        f"{sum(a.text == b.text for a, b in pairs)} texts the same",
        flush=True,
    )


def wait_for(state: str) -> None:
    while read_learning()["trainer"] != state:
        time.sleep(0.2)


with ExitStack() as servers:
    folder = servers.enter_context(TemporaryDirectory())
    (_, usual), (gateway, learning) = start(servers), start(servers, f"--learn={folder}")
    listed = read_prompts(args.prompts, None)
    prompts = iter(listed[100:])
    compare_while("waiting")
    with ThreadPoolExecutor(8) as users:
        list(users.map(lambda chat: learning.stream(chat, SETTINGS), listed[:100]))
    for state in ("answering", "training"):
        wait_for(state)
        compare_while(state)
