"""Sends a learning server the traffic of a new domain, and measures it before and after.

Unknown arguments go to `paradraft serve`. The prompts that measure it opt out of recording.
"""

import argparse
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from paradraft.bench.endpoint import Run, find_contenders
from paradraft.bench.loops import is_looping
from paradraft.bench.plot import check_target
from paradraft.text.prompt_files import Chat, read_prompts
from servers import start_server

PROBE_SECONDS = 45

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--traffic", type=Path, required=True, help="prompts of the new domain")
parser.add_argument("--unseen", type=Path, required=True, help="others of that domain")
parser.add_argument("--old", type=Path, help="prompts of a domain that it should not forget")
parser.add_argument("--requests", type=int, default=300, help="of traffic, at most")
parser.add_argument("--users", type=int, default=16, help="that send it")
parser.add_argument("--pause", type=float, default=0, help="seconds after each request")
parser.add_argument("--minutes", type=float, default=25, help="after which learning is ended")
parser.add_argument("--max-prompts", type=int, default=30, help="to measure, from each file")
parser.add_argument("--stop", help="a string that ends an answer, for a base model")
parser.add_argument("--learn", help="a new folder, to keep what is learned")
parser.add_argument("--plot", type=Path)
args, serve_flags = parser.parse_known_args()

TRAFFIC = {"max_tokens": 256, "temperature": 0, "stop": args.stop}
MEASURING = TRAFFIC | {"learn": False}


class Sample(NamedTuple):
    time: float
    run: Run
    plain: Run | None = None


def accepted_length(samples: list[Sample]) -> float:
    counters = [sample.run.counters for sample in samples]
    accepted = sum(one.accepted_by_position.total() for one in counters)
    return 1 + accepted / max(1, sum(one.num_drafts for one in counters))


def describe(samples: list[Sample]) -> str:
    figures = f"accepted length {accepted_length(samples):.3f}"
    if pairs := [(one.plain.total_seconds, one.run.total_seconds) for one in samples if one.plain]:
        plain_seconds, seconds = map(sum, zip(*pairs, strict=True))
        figures += f", {plain_seconds / seconds:.2f}x plain"
    return f"{figures} ({len(samples)} prompts)"


def ask(chat: Chat, *, plain_first: bool | None = None) -> Sample:
    """With `plain_first` it also decodes plainly. Every text must equal the prompt's first."""
    before = plain.run(chat, MEASURING) if plain_first else None
    run = speculative.run(chat, MEASURING)
    after = plain.run(chat, MEASURING) if plain_first is False else None
    for one in filter(None, (before, run, after)):
        texts.setdefault(str(chat), []).append(one.text)
    return Sample(time.time(), run, before or after)


def measure(moment: str) -> dict[str, list[Sample]]:
    found = {"unseen": [ask(one, plain_first=i % 2 == 0) for i, one in enumerate(unseen)]}
    found |= {"old": list(map(ask, old))} if old else {}
    for name, samples in found.items():
        varied = [sample for sample in samples if not is_looping(sample.run.text)]
        print(
            f"{moment}, {name}: {describe(samples)}; without loops {describe(varied)}", flush=True
        )
    return found


def send(chat: Chat) -> bool:
    if is_in_time := time.time() < deadline:
        speculative.stream(chat, TRAFFIC)
        time.sleep(args.pause)
    return is_in_time


def read_learning() -> dict[str, Any]:
    return speculative.client.get("learning").json()["learning"]


def probe_until_learned() -> list[Sample]:
    """Until the trainer has nothing left to do, or the time is up."""
    probes, prompts, num_idle = [], itertools.cycle(unseen), 0
    for second in itertools.count():
        num_idle = num_idle + 1 if read_learning()["trainer"] == "waiting" else 0
        if num_idle > 5 or time.time() > deadline:
            break
        if second % PROBE_SECONDS == 0:
            probes.append(ask(next(prompts)))
        time.sleep(1)
    return probes


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    def minute(moment: float) -> float:
        return (moment - began) / 60

    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(0, minute(ended), color="0.92", label=f"{num_sent} requests of the new domain")
    series = {"unseen": (args.unseen, "C0", probes), "old": (args.old, "C1", [])}
    for name in before:
        file, colour, between = series[name]
        samples = [*before[name], *between, *after[name]]
        points = [(minute(one.time), accepted_length([one])) for one in samples]
        axes.scatter(*zip(*points, strict=True), s=12, color=colour, alpha=0.5, label=file.stem)
        for spell in (before[name], after[name]):
            start, end, mean = minute(spell[0].time), minute(spell[-1].time), accepted_length(spell)
            axes.plot([start, end], [mean, mean], color=colour, linewidth=3)
            axes.annotate(f"{mean:.2f}", ((start + end) / 2, 1.05), ha="center", color=colour)
    for version in learned["versions"]:
        axes.axvline(minute(version["created"]), color="0.3", linestyle="--", linewidth=1)
        axes.annotate(f"v{version['version']} ", (minute(version["created"]), 1.05), ha="right")
    axes.set(
        xlabel="Minutes since the change", ylabel="Accepted length of a request", ylim=(1, None)
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


if args.plot:
    check_target(args.plot)
traffic = read_prompts(args.traffic, args.requests)
unseen = read_prompts(args.unseen, args.max_prompts)
old = read_prompts(args.old, args.max_prompts) if args.old else []
texts: dict[str, list[str]] = {}

with ExitStack() as stack:
    folder = args.learn or stack.enter_context(TemporaryDirectory())
    _, url = start_server(stack, f"--learn={folder}", *serve_flags)
    plain, speculative = find_contenders(url, None, None)
    speculative.warm_up(MEASURING)
    before = measure("Before")

    began = time.time()
    deadline = began + 60 * args.minutes
    with ThreadPoolExecutor(args.users) as users:
        num_sent = sum(users.map(send, traffic))
    ended = time.time()
    probes = probe_until_learned()
    learned = read_learning()
    subprocess.run([sys.executable, "-m", "paradraft", "learn", "pin", folder], check=True)
    after = measure("After")

print(f"{num_sent} requests took {(ended - began) / 60:.1f} minutes: {learned['recorded']}")
for version in learned["versions"]:
    lengths = [version[moment]["accepted_length"] for moment in ("before", "after")]
    print(
        f"Version {version['version']} after {(version['created'] - began) / 60:.1f} minutes, from "
        f"{version['tokens']} tokens: held out {lengths[0]:.2f} to {lengths[1]:.2f}, "
        f"{version['standing']}"
    )
for name in before:
    ratio = accepted_length(after[name]) / accepted_length(before[name])
    print(f"Accepted length after over before, {name}: {ratio:.3f}")
num_same = sum(len({*given}) == 1 for given in texts.values())
print(f"Prompts with one text throughout: {num_same} of {len(texts)}")
if args.plot:
    draw(args.plot)
