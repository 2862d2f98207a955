"""One user's speed with workers as Ray actors and as plain processes, request by request."""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles

import psutil
from servers import start_server

from paradraft.bench.endpoint import Contender, find_contenders
from paradraft.text.prompt_files import Chat, read_prompts

SETTINGS = {"max_tokens": 128, "temperature": 0}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path)
parser.add_argument("--max-prompts", type=int, default=60)
args = parser.parse_args()


def start(stack: ExitStack, *flags: str) -> tuple[psutil.Popen, Contender]:
    began = time.time()
    process, url = start_server(stack, *flags)
    print(f"Ready {' '.join(flags) or 'with Ray'}: {time.time() - began:.0f} s")
    server = find_contenders(url, None, None)[-1]
    server.warm_up(SETTINGS)
    return process, server


def time_request(server: Contender, chat: Chat, paused: list[psutil.Process]) -> float:
    with ExitStack() as stack:
        for process in paused:
            process.suspend()
            stack.callback(process.resume)
        return server.stream(chat, SETTINGS).total_seconds


with ExitStack() as servers:
    (_, plain), (gateway, with_ray) = start(servers, "--no-ray"), start(servers)
    # Ray's own processes are paused in the other's turns, which they would slow down alike.
    daemons = [one for one in gateway.children(True) if ".live" not in " ".join(one.cmdline())]
    turns, pairs = [(plain, daemons), (with_ray, [])], []
    for index, chat in enumerate(read_prompts(args.prompts, args.max_prompts)):
        order = (-1) ** index
        pairs.append([time_request(who, chat, idle) for who, idle in turns[::order]][::order])

low, middle, high = quantiles([without / under for without, under in pairs])
without, under = map(sum, zip(*pairs, strict=True))
print(f"Speed with Ray over without: {without / under:.3f} in all")
print(f"By request: median {middle:.3f}, quartiles {low:.3f} and {high:.3f}")
