"""Runs `paradraft bench` with llama.cpp's server as further contenders, one for each setting.

Arguments that are not listed here go to `paradraft bench`.
"""

import argparse
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path

import httpx

from paradraft.core.cores import count_cores

NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
DRAFT = "--spec-type draft-simple -md {} --spec-draft-n-max {} --spec-draft-p-min {}"


def pair(text: str) -> str:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers with a comma between them")
    return text


parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--llama-server", required=True, metavar="PATH")
parser.add_argument("--gguf", required=True, nargs="+", type=Path, metavar="FILE", help="its files")
parser.add_argument(
    "--ngrams",
    type=pair,
    nargs="*",
    default=["2,3", "3,4", "4,8"],
    metavar="MATCH,DRAFTS",
    help="its n-gram speculation, beside none (default: %(default)s)",
)
parser.add_argument("--draft-gguf", type=Path, metavar="FILE", help="a small model to draft for it")
parser.add_argument(
    "--drafts",
    type=pair,
    nargs="+",
    default=["3,0.75"],
    metavar="MOST,CHANCE",
    help="how far that model drafts, and how sure it must be (default: %(default)s)",
)
parser.add_argument("--llama-flags", default="-c 8192 -np 1", help="(default: %(default)s)")
parser.add_argument("--threads", type=int, metavar="N", help="for every server")
args, bench_args = parser.parse_known_args()
if args.threads:
    bench_args += ["--threads", str(args.threads)]
settings = {"plain": ""} | {f"n-grams {one}": NGRAM.format(*one.split(",")) for one in args.ngrams}
if args.draft_gguf:
    small = shlex.quote(str(args.draft_gguf))
    settings |= {f"drafts {one}": DRAFT.format(small, *one.split(",")) for one in args.drafts}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start(stack: ExitStack, model: Path, setting: str) -> str:
    """Returns its URL once it is ready."""
    port = free_port()
    flags = f"--offline --host 127.0.0.1 --port {port} --verbosity 1"
    flags += f" -t {args.threads or count_cores()} {settings[setting]} {args.llama_flags}"
    command = [args.llama_server, "-m", str(model), *shlex.split(flags)]
    server = stack.enter_context(subprocess.Popen(command, stdout=sys.stderr))
    stack.callback(server.terminate)
    url = f"http://127.0.0.1:{port}"
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health").is_success:
                return url
        time.sleep(0.2)
    sys.exit(f"This command failed: {shlex.join(command)}")


with ExitStack() as servers:
    for model, setting in product(args.gguf, settings):
        name = f"llama.cpp, {model.stem}, {setting}"
        bench_args += ["--url", start(servers, model, setting), "--name", name]
    sys.exit(subprocess.call([sys.executable, "-m", "paradraft", "bench", *bench_args]))
